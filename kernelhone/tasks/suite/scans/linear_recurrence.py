"""The gated recurrence h = a * h + (1 - a) * x of linear RNNs and state-space models."""

import torch
from torch import nn

batch = 32
steps = 256
width = 4096


class Model(nn.Module):
    def forward(self, gate: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        decay = gate.sigmoid()
        state = torch.zeros_like(x[:, 0])
        states = []
        for step in range(x.shape[1]):
            state = torch.lerp(x[:, step], state, decay[:, step])
            states.append(state)
        return torch.stack(states, dim=1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, steps, width) + 2, torch.randn(batch, steps, width)]


def get_init_inputs() -> list[int]:
    return []
