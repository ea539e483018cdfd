"""What the compiler made of a kernel, and the launches that the driver would refuse."""

import math
import re
import struct
from functools import cache

from msgspec import Struct

from kernelhone.cuda import Binary, Extent
from kernelhone.records.task import Gpu

_GRID = (2**31 - 1, 65535, 65535)
_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 0x05  # EIATTR_MAX_THREADS, the cubin's record of __launch_bounds__


class Resources(Struct, frozen=True):
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    max_threads: int


@cache
def resources(binary: Binary, name: str) -> Resources:
    symbol = binary.symbols[name]
    report = binary.log.partition(f"Compiling entry function '{symbol}'")[2].partition("Compiling entry")[0]

    def figure(unit: str) -> int:
        found = re.search(rf"(\d+) {unit}", report)
        return int(found[1]) if found else 0

    return Resources(
        registers=figure("registers"),
        spill_bytes=figure("bytes spill stores"),
        stack_bytes=figure("bytes stack frame"),
        shared_bytes=figure("bytes smem"),
        max_threads=_launch_bound(_section(binary.cubin, f".nv.info.{symbol}")),
    )


def refusal(needs: Resources, gpu: Gpu, grid: Extent, block: Extent, dynamic_shared: int) -> str | None:
    for what, extent, most in ("grid", grid, _GRID), ("block", block, _BLOCK):
        if not all(1 <= size <= limit for size, limit in zip(extent, most, strict=True)):
            return f"the {what} {extent} is not between (1, 1, 1) and {most}"
    threads = math.prod(block)
    if threads > 1024:
        return f"the block {block} has {threads} threads, and the most is 1024"
    if threads > needs.max_threads:
        return f"the block has {threads} threads, but __launch_bounds__ allows {needs.max_threads}"
    # A warp's registers come in units of 256, from one of the four quarters of the register file.
    fitting = 4 * (16384 // (math.ceil(needs.registers / 8) * 256)) * 32
    if threads > fitting:
        return (
            f"its {needs.registers} registers allow {fitting} threads in a block, not {threads}. "
            f"Launch fewer, or declare __launch_bounds__({threads})"
        )
    if not 0 <= dynamic_shared <= gpu.shared_bytes - needs.shared_bytes:
        return (
            f"it needs {needs.shared_bytes} bytes of static and {dynamic_shared} of dynamic shared memory, "
            f"and a block on the {gpu.name} has {gpu.shared_bytes}"
        )
    return None


def _section(elf: bytes, name: str) -> bytes:
    table, entry_size, count, names_index = struct.unpack_from("<40xQ10xHHH", elf)
    sections = [struct.unpack_from("<I20xQQ", elf, table + i * entry_size) for i in range(count)]
    names = sections[names_index][1]
    wanted = name.encode() + b"\0"
    return next(
        elf[start : start + size] for at, start, size in sections if elf.startswith(wanted, names + at)
    )


def _launch_bound(info: bytes) -> int:
    """Each record is a format, an attribute, and either a value or (format 4) the length of one."""
    at = 0
    while at < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, at)
        if attribute == _MAX_THREADS:
            return math.prod(struct.unpack_from("<3I", info, at + 4))
        at += 4 + (length if form == 4 else 0)
    return 1024
