"""A few numbers that tell whether two tensors are nearly equal, without putting them side by side."""

import math

import torch
from msgspec import Struct

_MOST_ELEMENTS = 1 << 20
_PROJECTIONS = 4


class Sketch(Struct, frozen=True):
    """Random projections, which keep the distance between two tensors to within a small factor."""

    elements: int
    projections: list[float]

    def distance(self, other: "Sketch") -> float:
        """An estimate of the norm of the difference. It is NaN if either tensor holds one."""
        if (self.elements, len(self.projections)) != (other.elements, len(other.projections)):
            return math.inf
        return math.dist(self.projections, other.projections) / math.sqrt(_PROJECTIONS)


class Sketcher:
    def __init__(self, device: str) -> None:
        self._device = device
        self._directions = torch.empty(0, _PROJECTIONS, dtype=torch.float64, device=device)

    def __call__(self, tensor: torch.Tensor) -> Sketch:
        values = tensor.detach().reshape(-1)[:_MOST_ELEMENTS].real.to(self._device, torch.float64)
        if len(values) > len(self._directions):
            # The same in every process and on every device, with no generator's state involved.
            steps = torch.arange(len(values) * _PROJECTIONS, dtype=torch.float64, device=self._device)
            self._directions = steps.square().sin().view(-1, _PROJECTIONS) * math.sqrt(2)
        values = values.nan_to_num(math.nan, 0, 0)
        return Sketch(tensor.numel(), (values @ self._directions[: len(values)]).tolist())
