"""Softmax over the rows of a matrix of logits."""

import torch
from torch import nn

rows = 8192
columns = 4096


class Model(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.softmax(x, dim=-1)


def get_inputs() -> list[torch.Tensor]:
    return [3 * torch.randn(rows, columns)]


def get_init_inputs() -> list[int]:
    return []
