"""One explicit step of the heat equation on the inside of a 3D grid: a seven-point stencil."""

import torch
from torch import nn

depth = 256
height = 512
width = 512


class Model(nn.Module):
    def forward(self, u: torch.Tensor) -> torch.Tensor:
        inside = u[1:-1, 1:-1, 1:-1]
        neighbours = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1]
        neighbours += u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
        neighbours += u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:]
        return inside + 0.1 * (neighbours - 6 * inside)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(depth, height, width)]


def get_init_inputs() -> list[int]:
    return []
