import mmap
import os
import subprocess
import tempfile
import threading
from contextlib import ExitStack

from kernelhone.harness.confine import Limits, exceeded

MIB = 1 << 20


def test_a_modest_worker_passes_and_so_does_one_that_is_gone(forked, scratch):
    assert forked(lambda: exceeded(os.getpid(), scratch)) is None
    assert exceeded(forked(os.getpid), scratch / "removed", Limits(processes=0)) is None


def test_children_count(forked, scratch):
    def work():
        with ExitStack() as children:
            for _ in range(3):
                children.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
            return [exceeded(os.getpid(), scratch, Limits(processes=most)) for most in (4, 3)]

    assert forked(work) == [None, "The candidate started more than 3 processes."]


def test_threads_count(forked, scratch):
    def work():
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        return exceeded(os.getpid(), scratch, Limits(threads=1))

    assert "threads" in forked(work)


def test_touched_memory_counts(forked, scratch):
    def work():
        with open("/proc/self/status") as status:  # noqa: PTH123
            before = next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) * 1024
        limits = Limits(memory_bytes=before + 32 * MIB)
        within = exceeded(os.getpid(), scratch, limits)
        held = mmap.mmap(-1, 64 * MIB)  # malloc might reuse pages that are already resident
        held[:: mmap.PAGESIZE] = b"x" * (len(held) // mmap.PAGESIZE)
        return within, exceeded(os.getpid(), scratch, limits), len(held)

    within, beyond, _ = forked(work)
    assert within is None and "host memory" in beyond


def test_scratch_is_measured_without_following_links(forked, scratch, tmp_path):
    def check(**limits):
        return forked(lambda: exceeded(os.getpid(), scratch, Limits(**limits)))

    (tmp_path / "big").write_bytes(os.urandom(8 * MIB))
    (scratch / "link").symlink_to(tmp_path)
    assert check(scratch_bytes=4 * MIB) is None
    (scratch / "deep").mkdir()
    (tmp_path / "big").rename(scratch / "deep/big")
    assert "4 MiB of files" in check(scratch_bytes=4 * MIB)
    assert "more than 2 files" in check(scratch_files=2)


def test_files_with_no_name_count(forked, scratch):
    def work():
        with tempfile.TemporaryFile(dir=scratch) as file:
            file.write(os.urandom(8 * MIB))
            return exceeded(os.getpid(), scratch, Limits(scratch_bytes=4 * MIB))

    assert "4 MiB of files" in forked(work)
