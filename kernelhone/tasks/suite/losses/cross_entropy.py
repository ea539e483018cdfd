"""The mean cross-entropy of a language model's logits."""

import torch
from torch import nn

tokens = 4096
vocabulary = 32000


class Model(nn.Module):
    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(logits, labels)


def get_inputs() -> list[torch.Tensor]:
    return [3 * torch.randn(tokens, vocabulary), torch.randint(vocabulary, (tokens,))]


def get_init_inputs() -> list[int]:
    return []
