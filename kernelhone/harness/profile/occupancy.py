"""Occupancy from a kernel's registers and shared memory, by the rules of CUDA's occupancy calculator."""

from kernelhone.records.profile import Occupancy
from kernelhone.records.task import Gpu

WARP = 32
PARTITIONS, PARTITION_REGISTERS, REGISTER_UNIT = 4, 16384, 256
RESERVED_SHARED, SHARED_UNIT = 1024, 128
# The warps and blocks that a multiprocessor holds, where that is not (48, 24).
RESIDENT = {
    75: (32, 16),
    80: (64, 32),
    86: (48, 16),
    87: (48, 16),
    90: (64, 32),
    100: (64, 32),
    103: (64, 32),
}


def occupancy(gpu: Gpu, registers: int, shared_bytes: int, block: int | None) -> Occupancy:
    """With no block size, the most that any size could reach."""
    sizes = [block] if block else range(WARP, 1025, WARP)
    share, limiter = max(
        (_at(gpu, registers, shared_bytes, size) for size in sizes), key=lambda each: each[0]
    )
    return Occupancy(theoretical=share, limiter=limiter if share < 1 else None, block=block)


def _at(gpu: Gpu, registers: int, shared_bytes: int, block: int) -> tuple[float, str]:
    most_warps, most_blocks = RESIDENT.get(gpu.arch, (48, 24))
    warps = _round_up(block, WARP) // WARP
    warp_registers = _round_up(max(registers, 1) * WARP, REGISTER_UNIT)
    block_shared = _round_up(shared_bytes + RESERVED_SHARED, SHARED_UNIT)
    limits = {
        "block size": most_warps // warps,
        "registers": PARTITION_REGISTERS // warp_registers * PARTITIONS // warps,
        "shared memory": (gpu.shared_bytes + RESERVED_SHARED) // block_shared,
        "blocks per SM": most_blocks,
    }
    limiter = min(limits, key=limits.__getitem__)
    return limits[limiter] * warps / most_warps, limiter


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
