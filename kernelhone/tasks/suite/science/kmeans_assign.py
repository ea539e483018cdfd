"""The assignment step of k-means: each point's nearest centroid, and its squared distance."""

import torch
from torch import nn

points = 2**18
clusters = 1024
width = 64


class Model(nn.Module):
    def forward(self, x: torch.Tensor, centroids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        distances = x.square().sum(dim=1, keepdim=True) - 2 * x @ centroids.T + centroids.square().sum(dim=1)
        distance, nearest = distances.min(dim=1)
        return nearest, distance


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(points, width), torch.randn(clusters, width)]


def get_init_inputs() -> list[int]:
    return []
