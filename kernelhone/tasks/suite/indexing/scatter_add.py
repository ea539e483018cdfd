"""A graph network's message passing: each edge adds its source's features to its target's."""

import torch
from torch import nn

nodes = 2**17
edges = 2**20
width = 128


class Model(nn.Module):
    def forward(self, x: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return x.index_add(0, targets, x[sources])


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(nodes, width), torch.randint(nodes, (edges,)), torch.randint(nodes, (edges,))]


def get_init_inputs() -> list[int]:
    return []
