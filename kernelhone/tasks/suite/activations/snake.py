"""The periodic activation of audio vocoders, with a frequency for each channel."""

import torch
from torch import nn

batch = 16
channels = 512
samples = 8192


class Model(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.log_frequency = nn.Parameter(torch.zeros(channels, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        frequency = self.log_frequency.exp()
        return x + torch.sin(frequency * x).square() / frequency


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, channels, samples)]


def get_init_inputs() -> list[int]:
    return [channels]
