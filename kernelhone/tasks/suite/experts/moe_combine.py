"""Gathers each token's expert outputs from their sorted order and mixes them, in bfloat16."""

import torch
from torch import nn

tokens = 8192
chosen = 4
width = 4096


class Model(nn.Module):
    def forward(self, outputs: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (outputs[slots].float() * weights[:, :, None]).sum(dim=1).to(outputs.dtype)


def get_inputs() -> list[torch.Tensor]:
    slots = torch.randperm(tokens * chosen).view(tokens, chosen)
    return [
        torch.randn(tokens * chosen, width, dtype=torch.bfloat16),
        slots,
        torch.randn(tokens, chosen).softmax(dim=-1),
    ]


def get_init_inputs() -> list[int]:
    return []
