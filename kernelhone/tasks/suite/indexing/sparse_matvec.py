"""A sparse matrix in CSR form, with rows of uneven length, times a vector."""

import torch
from torch import nn

rows = 2**20
columns = 2**20
nonzeros = 2**25


class Model(nn.Module):
    def forward(
        self, row_starts: torch.Tensor, column_indices: torch.Tensor, values: torch.Tensor, x: torch.Tensor
    ) -> torch.Tensor:
        row_indices = torch.repeat_interleave(row_starts.diff(), output_size=len(values))
        return values.new_zeros(len(row_starts) - 1).index_add(0, row_indices, values * x[column_indices])


def get_inputs() -> list[torch.Tensor]:
    row_starts = torch.randint(nonzeros + 1, (rows + 1,)).sort().values
    row_starts[0], row_starts[-1] = 0, nonzeros
    return [row_starts, torch.randint(columns, (nonzeros,)), torch.randn(nonzeros), torch.randn(columns)]


def get_init_inputs() -> list[int]:
    return []
