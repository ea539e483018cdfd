"""A recommender's lookup: the weighted sum of a few rows of a large table."""

import torch
from torch import nn

bags = 16384
bag_size = 32
entries = 2**20
width = 128


class Model(nn.Module):
    def __init__(self, entries: int, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(entries, width)

    def forward(self, indices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (self.table(indices) * weights[:, :, None]).sum(dim=1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(entries, (bags, bag_size)), torch.rand(bags, bag_size)]


def get_init_inputs() -> list[int]:
    return [entries, width]
