"""The logarithm of the Bessel function I0, which normalises a von Mises density, without overflow."""

import torch
from torch import nn

elements = 2**26


class Model(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.special.i0e(x).log() + x.abs()


def get_inputs() -> list[torch.Tensor]:
    return [30 * torch.rand(elements)]


def get_init_inputs() -> list[int]:
    return []
