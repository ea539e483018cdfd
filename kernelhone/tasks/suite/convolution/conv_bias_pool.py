"""A convolution, its bias, a ReLU and a 2 x 2 max pool."""

import torch
from torch import nn

batch = 64
in_channels = 64
out_channels = 128
side = 112


class Model(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.max_pool2d(self.conv(x).relu(), 2)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, in_channels, side, side)]


def get_init_inputs() -> list[int]:
    return [in_channels, out_channels]
