"""A transformer's residual add and RMS norm, in bfloat16."""

import torch
from torch import nn

tokens = 16384
width = 4096


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width, dtype=torch.bfloat16))

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        hidden = (x + residual).float()
        scale = torch.rsqrt(hidden.square().mean(dim=-1, keepdim=True) + 1e-6)
        return (hidden * scale).to(x.dtype) * self.weight


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, width, dtype=torch.bfloat16) for _ in ("x", "residual")]


def get_init_inputs() -> list[int]:
    return [width]
