"""A detector's sigmoid focal loss, summed over the classes of each anchor."""

import torch
from torch import nn

anchors = 2**19
classes = 80


class Model(nn.Module):
    def forward(self, logits: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
        wrongness = torch.where(present, -logits, logits)
        weight = torch.where(present, 0.25, 0.75) * wrongness.sigmoid().square()
        return (weight * nn.functional.softplus(wrongness)).sum(dim=-1)


def get_inputs() -> list[torch.Tensor]:
    return [2 * torch.randn(anchors, classes), torch.rand(anchors, classes) < 0.1]


def get_init_inputs() -> list[int]:
    return []
