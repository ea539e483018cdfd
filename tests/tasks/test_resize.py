import pytest

from kernelhone.errors import TaskError
from kernelhone.tasks.resize import LARGE, SMALL, Resizer


def resizer_of(task):
    return Resizer(task, task.sizes)


def test_a_terabyte_task_shrinks_without_being_allocated(task_of):
    resizer = resizer_of(task_of("x.softmax(axis)", sizes="rows, columns, axis = 2**20, 2**18, 1"))
    small = resizer.shrunk(SMALL)
    assert SMALL / 4 <= small["rows"] * small["columns"] <= SMALL
    assert small["rows"] == 4 * small["columns"] and small["axis"] == 1
    [wide] = resizer.wide()
    assert wide["columns"] == 2**18 and resizer.load(wide) <= LARGE


def test_odd_sizes_differ_where_they_may_and_stay_tied_where_they_must(task_of):
    task = task_of(
        "x @ y",
        "torch.randn(m, k), torch.randn(also_k, n)",
        sizes="m = 64\n" + " " * 16 + "k, also_k, n = 32, 32, 64",
    )
    odd = resizer_of(task).odd(task.sizes)
    assert all(size % 2 for size in odd.values())
    assert odd["k"] == odd["also_k"] and odd["m"] != odd["n"]


def test_sizes_that_must_divide_still_do(task_of):
    task = task_of(
        "self.norm(x)",
        init="self.norm = nn.GroupNorm(groups, columns)",
        sizes="rows, columns, groups = 4096, 7680, 12",
    )
    resizer = resizer_of(task)
    for sizes in (small := resizer.shrunk(SMALL), resizer.odd(small)):
        assert resizer.load(sizes) <= SMALL and sizes["columns"] % sizes["groups"] == 0


def test_a_reference_that_reads_values_runs_only_once_it_is_small(task_of):
    resizer = resizer_of(task_of("x / x.max().item()", sizes="rows, columns = 2**20, 2**18"))
    assert resizer.footprint(resizer.shrunk(SMALL)).outputs
    assert not resizer.footprint(resizer.declared).outputs


def test_a_broken_reference_is_blamed_with_its_line(task_of):
    resizer = resizer_of(task_of("x @ x"))
    with pytest.raises(TaskError, match=r"line 10: Model.forward raised RuntimeError"):
        resizer.footprint(resizer.declared)
