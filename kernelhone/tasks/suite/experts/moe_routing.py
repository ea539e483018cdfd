"""A mixture of experts' router: each token's best experts, and their normalised weights."""

import torch
from torch import nn

tokens = 65536
experts = 128
chosen = 8


class Model(nn.Module):
    def __init__(self, chosen: int) -> None:
        super().__init__()
        self.chosen = chosen

    def forward(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        weights, indices = logits.topk(self.chosen, dim=-1)
        return weights.softmax(dim=-1), indices


def get_inputs() -> list[torch.Tensor]:
    return [2 * torch.randn(tokens, experts)]


def get_init_inputs() -> list[int]:
    return [chosen]
