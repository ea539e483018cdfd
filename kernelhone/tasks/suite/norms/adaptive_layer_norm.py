"""A diffusion transformer's layer norm, scaled and shifted for each sample, in bfloat16."""

import torch
from torch import nn

batch = 16
tokens = 4096
width = 1152


class Model(nn.Module):
    def forward(self, x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        return nn.functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def get_inputs() -> list[torch.Tensor]:
    scale, shift = (torch.randn(batch, width, dtype=torch.bfloat16) for _ in range(2))
    return [torch.randn(batch, tokens, width, dtype=torch.bfloat16), scale, shift]


def get_init_inputs() -> list[int]:
    return []
