"""One decoding step of grouped-query attention over caches of uneven length, in bfloat16."""

import torch
from torch import nn

batch = 32
key_heads = 8
queries_per_key = 4
tokens = 4096
head_width = 128


class Model(nn.Module):
    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        kept = torch.arange(key.shape[2], device=key.device) < lengths[:, None, None, None]
        return nn.functional.scaled_dot_product_attention(query, key, value, kept, enable_gqa=True)


def get_inputs() -> list[torch.Tensor]:
    query = torch.randn(batch, key_heads * queries_per_key, 1, head_width, dtype=torch.bfloat16)
    key, value = (torch.randn(batch, key_heads, tokens, head_width, dtype=torch.bfloat16) for _ in range(2))
    return [query, key, value, torch.randint(1, tokens + 1, (batch,))]


def get_init_inputs() -> list[int]:
    return []
