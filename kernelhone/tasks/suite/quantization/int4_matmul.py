"""A float16 matmul with 4-bit weights: two to a byte, low half first, with a scale for each group."""

import torch
from torch import nn

tokens = 16
outputs = 8192
groups = 64
group_bytes = 64


class Model(nn.Module):
    def __init__(self, outputs: int, groups: int) -> None:
        super().__init__()
        self.scales = nn.Parameter((1 + torch.rand(outputs, groups, dtype=torch.float16)) / 200)

    def forward(self, x: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
        levels = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
        weight = (levels.to(x.dtype) - 8) * self.scales[:, :, None]
        return x @ weight.flatten(1).T


def get_inputs() -> list[torch.Tensor]:
    packed = torch.empty(outputs, groups, group_bytes, dtype=torch.uint8).random_()
    return [torch.randn(tokens, groups * group_bytes * 2, dtype=torch.float16), packed]


def get_init_inputs() -> list[int]:
    return [outputs, groups]
