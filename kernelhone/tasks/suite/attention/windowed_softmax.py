"""Attention weights from scores, with a tanh cap and a causal sliding window."""

import torch
from torch import nn

heads = 16
tokens = 2048
window = 512
cap = 30.0


class Model(nn.Module):
    def __init__(self, window: int) -> None:
        super().__init__()
        self.window = window

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        position = torch.arange(scores.shape[-1], device=scores.device)
        distance = position[:, None] - position
        capped = cap * torch.tanh(scores / cap)
        return capped.masked_fill((distance < 0) | (distance >= self.window), -torch.inf).softmax(dim=-1)


def get_inputs() -> list[torch.Tensor]:
    return [8 * torch.randn(heads, tokens, tokens)]


def get_init_inputs() -> list[int]:
    return [window]
