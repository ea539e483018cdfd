"""The KL divergence of a student's softened logits from a teacher's, for each token."""

import torch
from torch import nn

tokens = 2048
vocabulary = 32000
temperature = 2.0


class Model(nn.Module):
    def forward(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        log_student = (student / temperature).log_softmax(dim=-1)
        log_teacher = (teacher / temperature).log_softmax(dim=-1)
        return (log_teacher.exp() * (log_teacher - log_student)).sum(dim=-1)


def get_inputs() -> list[torch.Tensor]:
    return [3 * torch.randn(tokens, vocabulary), 3 * torch.randn(tokens, vocabulary)]


def get_init_inputs() -> list[int]:
    return []
