"""The likeliest token in each row of logits, and its log-probability."""

import torch
from torch import nn

batch = 512
vocabulary = 128256


class Model(nn.Module):
    def forward(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return logits.argmax(dim=-1), logits.log_softmax(dim=-1).amax(dim=-1)


def get_inputs() -> list[torch.Tensor]:
    return [3 * torch.randn(batch, vocabulary)]


def get_init_inputs() -> list[int]:
    return []
