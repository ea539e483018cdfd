"""Rotary position embedding, which pairs each head's two halves, in bfloat16."""

import torch
from torch import nn

batch = 8
heads = 32
tokens = 2048
pairs = 64


class Model(nn.Module):
    def forward(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        first, second = x.float().chunk(2, dim=-1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def get_inputs() -> list[torch.Tensor]:
    angles = torch.outer(torch.arange(tokens), 1e4 ** (-torch.arange(pairs) / pairs))
    return [torch.randn(batch, heads, tokens, 2 * pairs, dtype=torch.bfloat16), angles]


def get_init_inputs() -> list[int]:
    return []
