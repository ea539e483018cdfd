"""The softened gravitational acceleration of each body by all the others."""

import torch
from torch import nn

bodies = 8192


class Model(nn.Module):
    def forward(self, positions: torch.Tensor, masses: torch.Tensor) -> torch.Tensor:
        offsets = positions - positions[:, None]
        pull = masses * (offsets.square().sum(dim=-1) + 0.01) ** -1.5
        return (pull[:, :, None] * offsets).sum(dim=1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(bodies, 3), torch.rand(bodies)]


def get_init_inputs() -> list[int]:
    return []
