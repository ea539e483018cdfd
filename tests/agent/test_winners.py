"""Standalone files, loaded as KernelBench loads them."""

import subprocess
import sys

import torch

from kernelhone.agent.winners import standalone

PREPARING = '''"""A docstring."""
from __future__ import annotations
import torch

class ModelNew(torch.nn.Module):
    def __init__(self) -> Undefined:
        super(ModelNew, self).__init__()
        self.weight, self.prepared = torch.nn.Parameter(torch.ones(1)), 0

    def prepare(self):
        self.doubled, self.prepared = 2 * self.weight.detach(), self.prepared + 1

    def forward(self, x):
        return x * self.doubled
'''
LAUNCHING = (
    'from kernelhone.cuda import Kernel\nModelNew = Kernel("__global__ void scale(float* x) {}", "scale")\n'
)
WITHOUT_US = """
import importlib.util, sys
find_spec = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: None if name == "kernelhone" else find_spec(name, *rest)
exec(sys.stdin.read(), context := {})
assert not hasattr(sys.modules["kernelhone"], "__file__")
assert context["ModelNew"].binary(90).cubin
"""


def test_prepare_is_called_once_after_each_move_or_load():
    exec(standalone(PREPARING), context := {})
    model, x = context["ModelNew"]().to(torch.float64), torch.ones(1)
    assert (model(x).dtype, model(x).item(), model.prepared) == (torch.float64, 2, 1)
    model.load_state_dict({"weight": torch.full([1], 3.0)})
    assert (model(x).item(), model.prepared) == (6, 2)
    model.to(torch.float32).prepare()
    assert (model(x).dtype, model.prepared) == (torch.float32, 3)


def test_a_cuda_kernel_compiles_without_kernelhone():
    subprocess.run([sys.executable, "-c", WITHOUT_US], input=standalone(LAUNCHING), text=True, check=True)
