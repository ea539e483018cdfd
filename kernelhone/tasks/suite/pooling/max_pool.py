"""The overlapping 3 x 3 max pool of a ResNet's stem."""

import torch
from torch import nn

batch = 128
channels = 64
side = 112


class Model(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.max_pool2d(x, kernel_size=3, stride=2, padding=1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, channels, side, side)]


def get_init_inputs() -> list[int]:
    return []
