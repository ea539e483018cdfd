"""A linear layer with a low-rank adapter, in bfloat16."""

import torch
from torch import nn

tokens = 4096
width = 4096
rank = 16


class Model(nn.Module):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.base = nn.Linear(width, width, bias=False, dtype=torch.bfloat16)
        self.down = nn.Linear(width, rank, bias=False, dtype=torch.bfloat16)
        self.up = nn.Linear(rank, width, bias=False, dtype=torch.bfloat16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + 2 * self.up(self.down(x))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, width, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [width, rank]
