"""The gate of a SwiGLU feed-forward layer."""

import torch
from torch import nn

tokens = 4096
width = 11008


class Model(nn.Module):
    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(gate) * up


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, width), torch.randn(tokens, width)]


def get_init_inputs() -> list[int]:
    return []
