"""The arguments of a call, and their split into tensors and everything else."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import torch


class Call(NamedTuple):
    """The arguments of a constructor or of `forward`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    upstream: list[torch.Tensor] | None = None  # for a backward pass, the gradient of each output

    def __call__(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)

    def split(self) -> tuple[bytes, list[torch.Tensor]]:
        """A skeleton and its tensors, wherever they sit. One that is passed twice is listed once."""
        tensors: dict[int, torch.Tensor] = {}

        class Splitter(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> int | None:
                if not isinstance(value, torch.Tensor):
                    return None
                tensors[id(value)] = value
                return list(tensors).index(id(value))

        skeleton = io.BytesIO()
        Splitter(skeleton).dump(self)
        return skeleton.getvalue(), list(tensors.values())

    @staticmethod
    def join(skeleton: bytes, tensors: Sequence[torch.Tensor]) -> "Call":
        """Undo `split`. This unpickles, so a skeleton must never come from a worker."""

        class Joiner(pickle.Unpickler):
            def persistent_load(self, index: int) -> torch.Tensor:
                return tensors[index]

        call: Call = Joiner(io.BytesIO(skeleton)).load()
        return call
