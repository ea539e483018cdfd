"""A sentence embedding: the mean of the tokens before the padding, scaled to unit length."""

import torch
from torch import nn

batch = 256
tokens = 512
width = 768


class Model(nn.Module):
    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        kept = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        mean = (x * kept[:, :, None]).sum(dim=1) / lengths[:, None]
        return nn.functional.normalize(mean, dim=-1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, tokens, width), torch.randint(1, tokens + 1, (batch,))]


def get_init_inputs() -> list[int]:
    return []
