"""The variance and mean of each column: a reduction across the slow axis."""

import torch
from torch import nn

rows = 65536
columns = 1024


class Model(nn.Module):
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.var_mean(x, dim=0)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(rows, columns) + 3]


def get_init_inputs() -> list[int]:
    return []
