"""A bias and the tanh form of GELU, in bfloat16."""

import torch
from torch import nn

tokens = 8192
width = 16384


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.randn(width, dtype=torch.bfloat16))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.gelu(x + self.bias, approximate="tanh")


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, width, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [width]
