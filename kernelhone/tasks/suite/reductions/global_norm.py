"""The Euclidean norm of a whole gradient, as taken before clipping."""

import torch
from torch import nn

elements = 2**27


class Model(nn.Module):
    def forward(self, gradient: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vector_norm(gradient)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(elements)]


def get_init_inputs() -> list[int]:
    return []
