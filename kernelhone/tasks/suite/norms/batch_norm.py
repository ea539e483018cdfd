"""A batch norm in training mode, which also updates its running statistics."""

import torch
from torch import nn

batch = 128
channels = 256
side = 56


class Model(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(x)


def get_inputs() -> list[torch.Tensor]:
    return [2 * torch.randn(batch, channels, side, side) + 1]


def get_init_inputs() -> list[int]:
    return [channels]
