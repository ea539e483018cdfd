"""One step of an LSTM."""

import torch
from torch import nn

batch = 4096
inputs = 512
width = 1024


class Model(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(inputs, 4 * width)
        self.from_hidden = nn.Linear(width, 4 * width, bias=False)

    def forward(
        self, x: torch.Tensor, hidden: torch.Tensor, cell: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        gates = self.from_input(x) + self.from_hidden(hidden)
        admit, forget, proposal, emit = gates.chunk(4, dim=-1)
        cell = forget.sigmoid() * cell + admit.sigmoid() * proposal.tanh()
        return emit.sigmoid() * cell.tanh(), cell


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, inputs), torch.randn(batch, width).tanh(), torch.randn(batch, width)]


def get_init_inputs() -> list[int]:
    return [inputs, width]
