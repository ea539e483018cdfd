"""The built-in tasks are sound, and compute what they say."""

import math
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from kernelhone.tasks.audit import audit
from kernelhone.tasks.files import SUITE, built_in, category
from kernelhone.tasks.load import Task
from kernelhone.tasks.reference import Reference
from kernelhone.tasks.resize import SMALL, Resizer
from kernelhone.tasks.variants import BRIEF

pytestmark = pytest.mark.usefixtures("kept_path")


@pytest.fixture
def kept_path(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))


def called(name, **sizes):
    instance = Task(built_in()[name]).at(sizes)
    model, call = instance.model(), instance.inputs()
    return model, call.args, call(model)


@pytest.mark.parametrize("name", built_in())
def test_each_task_shrinks_passes_the_audit_and_takes_other_values(name):
    task = Task(built_in()[name])
    resizer = Resizer(task, task.sizes)
    small = resizer.shrunk(SMALL)
    odd = resizer.odd(small)
    assert resizer.load(task.sizes) > 1 << 22 and resizer.load(small) <= SMALL and odd != small
    with torch.no_grad():
        assert audit(task.at(small), seed=0) is None
        reference = Reference(task.at(odd), seed=0)
        trials = [trial for variant in BRIEF if (trial := reference.usable(variant))]
        assert len(trials) >= len(BRIEF) - 1  # large values may overflow float16
        assert all(trial.truth and trial.telling for trial in trials)


def test_names_are_unique_and_in_the_manual():
    assert len(built_in()) == len(list(SUITE.glob("*/[!_]*.py")))
    assert built_in().keys().isdisjoint(map(category, built_in().values()))
    manual = (Path(__file__).parents[2] / "docs/tasks.md").read_text()
    rows = re.findall(r"(?m)^\| `(\w+)` \| (.*)", manual)
    listed = {(group, name) for group, rest in rows for name in re.findall(r"`(\w+)`", rest)}
    assert {(category(path), name) for name, path in built_in().items()} <= listed


def test_adamw_is_pytorchs():
    _, (weight, gradient, mean, square), (stepped, *_) = called("adamw", elements=100)
    weight.grad = gradient
    optimizer = torch.optim.AdamW([weight], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1)
    optimizer.state[weight] = {"step": torch.tensor(4.0), "exp_avg": mean, "exp_avg_sq": square}
    optimizer.step()
    torch.testing.assert_close(stepped, weight)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_matvec_reads_csr():
    _, (starts, columns, values, x), got = called("sparse_matvec", rows=9, columns=7, nonzeros=20)
    torch.testing.assert_close(got, torch.sparse_csr_tensor(starts, columns, values, (9, 7)) @ x)


def test_fft_conv_is_causal():
    model, (x, gate), got = called("fft_conv", batch=2, channels=3, steps=11)
    direct = nn.functional.conv1d(nn.functional.pad(x, (10, 0)), model.filter.flip(-1)[:, None], groups=3)
    torch.testing.assert_close(got, gate * (direct + model.skip * x))


def test_int4_weights_use_both_halves_of_a_byte():
    model, (x, packed), got = called("int4_matmul", tokens=2, outputs=3, groups=2, group_bytes=8)
    low, high = ((half.float() - 8) * model.scales[:, :, None] for half in (packed % 16, packed // 16))
    expected = x[:, ::2].float() @ low.flatten(1).T + x[:, 1::2].float() @ high.flatten(1).T
    assert len(torch.unique(packed // 16)) > 8
    torch.testing.assert_close(got.float(), expected, atol=1e-3, rtol=1e-2)


def test_log_bessel_matches_the_series():
    _, (x,), got = called("log_bessel", elements=20)
    series = [sum((value / 2) ** (2 * k) / math.factorial(k) ** 2 for k in range(60)) for value in x.tolist()]
    torch.testing.assert_close(got, torch.tensor(series).log())
