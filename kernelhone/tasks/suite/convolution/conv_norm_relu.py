"""A convolution, a group norm and a ReLU, as in a diffusion model's block."""

import torch
from torch import nn

batch = 32
channels = 128
side = 64


class Model(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.norm = nn.GroupNorm(4, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.norm(self.conv(x)))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, channels, side, side)]


def get_init_inputs() -> list[int]:
    return [channels]
