"""A layer norm with a gain and a bias, in float16."""

import torch
from torch import nn

tokens = 16384
width = 4096


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, dtype=torch.float16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(x)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, width, dtype=torch.float16) + 1]


def get_init_inputs() -> list[int]:
    return [width]
