"""Inputs and weights that a candidate cannot predict."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from kernelhone.tasks.weights import weights


def _normal(like: torch.Tensor) -> torch.Tensor:
    # 8-bit floats have no generator or arithmetic of their own.
    return torch.randn_like(like, dtype=like.dtype if like.element_size() > 1 else torch.float32)


def _large(like: torch.Tensor) -> torch.Tensor:
    """The first row and column lie below -100, where a softmax whose maximum starts at 0 underflows.

    The corners are the largest of their rows and columns, so a maximum that skips an end is wrong.
    """
    values = _normal(like)
    grid = values.squeeze()
    if grid.dim() > 1:
        for edge in (grid[0], grid[..., 0]):
            edge.copy_(-1.5 - edge.abs())
        grid[(0,) * grid.dim()] = -1.1
    if grid.dim():
        grid[(-1,) * grid.dim()] = 6
    return values.mul_(100)


def _negative(like: torch.Tensor) -> torch.Tensor:
    """This shows a maximum that is padded with 0 and, by its corners, a minimum that skips an end."""
    values = _normal(like).abs().neg_().sub_(0.5)
    for end in (0, -1):
        values[(end,) * values.dim()] -= 5
    return values


def _spiked(like: torch.Tensor) -> torch.Tensor:
    values = _normal(like).contiguous()
    spots = torch.randint(values.numel(), (1 + values.numel() // 500,), device=values.device)
    values.view(-1)[spots] = values.view(-1)[spots].sgn() * 100
    return values


_VALUES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "signed": _normal,
    "large": _large,
    "tiny": lambda like: _normal(like).mul_(0.01),
    "negative": _negative,
    "spiked": _spiked,
}


class Variant(NamedTuple):
    values: str = "own"
    new_weights: bool = False
    transposed: bool = False
    positive: bool = False  # the second try, where the reference needs positive values

    def __str__(self) -> str:
        if self.transposed:
            return "transposed"
        return f"{self.values} (made positive)" if self.positive and self.values != "own" else self.values

    def applied(self, tensor: torch.Tensor) -> torch.Tensor:
        """Integers keep their values, and so do additive masks."""
        if self.values != "own" and is_inexact(tensor) and tensor.numel() and not _is_mask(tensor):
            values = _VALUES[self.values](tensor)
            tensor = torch.empty_like(tensor).copy_(values.abs() if self.positive else values)
        return _strided(tensor) if self.transposed else tensor


OWN, SIGNED, LARGE, TINY = Variant(), Variant("signed"), Variant("large"), Variant("tiny")
REWEIGHTED = Variant("signed", new_weights=True)
# Weights stay as they are until a variant renews them. Ten calls, so the tenth is checked too.
FULL = (
    OWN,
    SIGNED,
    TINY,
    Variant(new_weights=True),
    LARGE,
    Variant("spiked"),
    Variant("negative"),
    Variant("signed", transposed=True),
    REWEIGHTED,
    SIGNED,
)
VALUES = (OWN, REWEIGHTED, LARGE, TINY, Variant("spiked"), Variant("negative"))
BRIEF = (OWN, REWEIGHTED, LARGE, Variant("negative"))


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def randomise(model: nn.Module, positive: bool) -> None:
    """New parameters at a scale where every branch shows in the output, and new running statistics."""
    parameters = dict(model.named_parameters())
    for name, tensor in weights(model).items():
        if not is_inexact(tensor) or not tensor.numel():
            continue
        if name in parameters and sum(size > 1 for size in tensor.shape) > 1 and not _is_flat(tensor):
            values = _normal(tensor) / math.sqrt(tensor.numel() / tensor.shape[0])
        elif name in parameters or name.endswith("_mean"):
            is_gain = name.endswith(("weight", "scale", "gamma")) or bool(tensor.flatten()[0] == 1)
            values = _normal(tensor) / 2 + is_gain
        elif name.endswith("_var"):
            values = torch.rand_like(tensor) + 0.5
            values.view(-1)[0] = 0.01  # small enough for a missing epsilon to show
        else:
            continue
        tensor.copy_(values.abs() if positive else values)


def _is_flat(tensor: torch.Tensor) -> bool:
    """A gain over several axes, such as a layer norm's, starts as ones and is no matrix."""
    return bool((tensor == 1).all())


def _is_mask(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_floating_point()
        and tensor.element_size() > 1
        and float(tensor.min()) <= max(-1e9, torch.finfo(tensor.dtype).min)
    )


def _strided(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in another layout."""
    if tensor.dim() > 1:
        return tensor.mT.contiguous().mT
    return torch.stack([tensor, tensor], dim=-1)[..., 0]
