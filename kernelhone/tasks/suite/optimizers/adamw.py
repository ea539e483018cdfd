"""One AdamW step, which returns the new weights and moments."""

import torch
from torch import nn

elements = 2**26
rate, decay, beta1, beta2, epsilon = 0.01, 0.1, 0.9, 0.95, 1e-8
step = 5


class Model(nn.Module):
    def __init__(self, step: int) -> None:
        super().__init__()
        self.step = step

    def forward(
        self, weight: torch.Tensor, gradient: torch.Tensor, mean: torch.Tensor, square: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        mean = beta1 * mean + (1 - beta1) * gradient
        square = beta2 * square + (1 - beta2) * gradient.square()
        update = (mean / (1 - beta1**self.step)) / ((square / (1 - beta2**self.step)).sqrt() + epsilon)
        return weight * (1 - rate * decay) - rate * update, mean, square


def get_inputs() -> list[torch.Tensor]:
    weight, gradient, mean = (0.02 * torch.randn(elements) for _ in range(3))
    return [weight, gradient, mean, 4e-4 * torch.rand(elements)]


def get_init_inputs() -> list[int]:
    return [step]
