"""A pre-norm decoder block with causal attention and a SwiGLU layer, in bfloat16."""

import torch
from torch import nn

batch = 8
tokens = 1024
heads = 16
head_width = 64
hidden = 2816


class Model(nn.Module):
    def __init__(self, heads: int, head_width: int, hidden: int) -> None:
        super().__init__()
        width = heads * head_width
        self.heads = heads
        self.attention_norm = nn.RMSNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-6)
        self.gate_up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.bfloat16()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(nn.functional.silu(gate) * up)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, tokens, heads * head_width, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [heads, head_width, hidden]
