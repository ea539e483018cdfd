"""Causal self-attention, in float16."""

import torch
from torch import nn

batch = 4
heads = 16
tokens = 2048
head_width = 64


class Model(nn.Module):
    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, heads, tokens, head_width, dtype=torch.float16) for _ in range(3)]


def get_init_inputs() -> list[int]:
    return []
