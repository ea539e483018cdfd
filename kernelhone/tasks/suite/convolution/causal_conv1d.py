"""The short causal depthwise convolution and SiLU of a state-space block, in bfloat16."""

import torch
from torch import nn

batch = 8
channels = 4096
steps = 2048
taps = 4


class Model(nn.Module):
    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(
            channels, channels, taps, padding=taps - 1, groups=channels, dtype=torch.bfloat16
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(self.conv(x)[:, :, : x.shape[-1]])


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, channels, steps, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [channels, taps]
