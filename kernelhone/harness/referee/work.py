"""Rules on whether the kernels, and not PyTorch, do the work. They look only at what ran."""

from collections.abc import Sequence

from kernelhone.tasks.cost import Operation, work

NO_KERNEL = (
    "No Triton or CUDA kernel was launched. A kernel must run on every call: no fallback to PyTorch, "
    "no remembered answer and no CUDA graph."
)
ONLY_COPIES = "Its kernels only copy their input or change nothing, so something else computes the result."
UNUSED = "The output is right even when the kernels are left out, so they do not compute it."


def copying_counts(reference: Sequence[Operation]) -> bool:
    """Whether the reference's answer is its input in another order."""
    return not work(reference) or any(each.name == "sort" for each in reference)


def left_to_pytorch(reference: Sequence[Operation], candidate: Sequence[Operation]) -> str | None:
    """The kernels must take over at least half of the reference's smallest step."""
    if work(reference):
        steps = [part for each in reference for part in (each.arithmetic, each.flops) if part]
        if work(reference) - work(candidate) >= min(steps) / 2:
            return None
    elif not reference or _moved(candidate) < _moved(reference):
        return None
    names = ", ".join(dict.fromkeys(each.name for each in sorted(candidate, key=lambda each: -work([each]))))
    return (
        f"PyTorch does as much work as in the reference ({names[:300]}), so the kernels replace none of it."
    )


def _moved(operations: Sequence[Operation]) -> int:
    return sum(each.bytes_moved for each in operations)
