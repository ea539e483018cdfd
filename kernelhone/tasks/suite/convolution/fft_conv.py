"""A gated causal convolution with a filter as long as the sequence, through the FFT."""

import torch
from torch import nn

batch = 8
channels = 768
steps = 4096


class Model(nn.Module):
    def __init__(self, channels: int, steps: int) -> None:
        super().__init__()
        self.filter = nn.Parameter(torch.randn(channels, steps) / steps**0.5)
        self.skip = nn.Parameter(torch.randn(channels, 1))

    def forward(self, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        steps = x.shape[-1]
        spectrum = torch.fft.rfft(x, n=2 * steps) * torch.fft.rfft(self.filter, n=2 * steps)
        return gate * (torch.fft.irfft(spectrum, n=2 * steps)[..., :steps] + self.skip * x)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, channels, steps), torch.randn(batch, channels, steps)]


def get_init_inputs() -> list[int]:
    return [channels, steps]
