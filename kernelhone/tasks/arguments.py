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
        skeleton = io.BytesIO()
        splitter = _Splitter(skeleton)
        splitter.dump(self)
        return skeleton.getvalue(), list(splitter.tensors.values())

    @staticmethod
    def join(skeleton: bytes, tensors: Sequence[torch.Tensor]) -> "Call":
        """Undo `split`. This unpickles, so a skeleton must never come from a worker."""
        call: Call = _Joiner(io.BytesIO(skeleton), tensors).load()
        return call


class _Splitter(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, torch.Tensor] = {}

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        self.tensors[id(value)] = value
        return list(self.tensors).index(id(value))


class _Joiner(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(file)
        self.tensors = tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self.tensors[index]
