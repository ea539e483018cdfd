"""Quantises each token to int8, and returns the levels with their scales."""

import torch
from torch import nn

tokens = 16384
width = 4096


class Model(nn.Module):
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scale = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-8) / 127
        return (x / scale).round().to(torch.int8), scale


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, width)]


def get_init_inputs() -> list[int]:
    return []
