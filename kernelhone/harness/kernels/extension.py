"""Watches candidates that are written for KernelBench, with `torch.utils.cpp_extension.load_inline`."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelhone.harness.kernels.extension_build import BuildFailed, Built, build
from kernelhone.harness.kernels.observer import Observer
from kernelhone.records.evaluation import KernelReport, Verdict
from kernelhone.records.task import Gpu

MODULE = "torch.utils.cpp_extension"
NEEDS_GPU = (
    "The load_inline extension compiles, but it can only run on a GPU. "
    "Kernels launched with kernelhone.cuda.Kernel, or written in Triton, are checked on the CPU too."
)


class Skipped(RuntimeError):
    """The observer left out a call, so there is no result to go on with."""


@dataclass(frozen=True)
class _Watch:
    observer: Observer
    emulate: bool


_watching: _Watch | None = None


@contextmanager
def watch(observer: Observer, gpu: Gpu, emulate: bool) -> Iterator[None]:
    """`load_inline` stays replaced afterwards, so that calling it again never builds again."""
    global _watching
    _when_imported(functools.partial(_replace, observer, gpu, Path.cwd()))
    _watching = _Watch(observer, emulate)
    try:
        yield
    finally:
        _watching = None


def _when_imported(action: Callable[[ModuleType], None]) -> None:
    """That module takes long to import and starts CUDA, so only the candidates that want it pay."""

    class Finder:
        def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
            if name != MODULE:
                return None
            spec: Any = PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                action(module)

            spec.loader.exec_module = execute_and_act
            return spec

    if MODULE in sys.modules:
        action(sys.modules[MODULE])
    else:
        sys.meta_path.insert(0, Finder())


def _replace(observer: Observer, gpu: Gpu, scratch: Path, cpp_extension: Any) -> None:
    original = inspect.unwrap(cpp_extension.load_inline)
    signature = inspect.signature(original)
    loaded: dict[str, ModuleType] = {}

    @functools.wraps(original)
    def load_inline(*args: Any, **kwargs: Any) -> ModuleType:
        arguments = signature.bind(*args, **kwargs).arguments
        key = repr(arguments)
        if key not in loaded:
            try:
                loaded[key] = _observed(build(original, arguments, gpu, scratch))
            except BuildFailed as failure:
                observer.fail(failure.verdict, failure.reason)
        return loaded[key]

    cpp_extension.load_inline = load_inline


def _observed(built: Built) -> ModuleType:
    for name, function in inspect.getmembers(built.module, inspect.isbuiltin):
        setattr(built.module, name, _observed_function(name, function, built.reports))
    return built.module


def _observed_function(name: str, function: Callable[..., Any], reports: list[KernelReport]) -> Any:
    """An extension's launches cannot be seen one by one, so a call stands for all of its kernels."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if _watching is None:
            return function(*args, **kwargs)
        observer = _watching.observer
        for report in reports:
            observer.compiled(report)
        if _watching.emulate:
            observer.fail(Verdict.UNCHECKED, NEEDS_GPU)
        if not reports:  # with no kernel in it, this is only PyTorch called from C++
            return function(*args, **kwargs)
        results: list[Any] = []
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        observer.launch(name, tensors, lambda: results.append(function(*args, **kwargs)))
        if not results:
            raise Skipped(f"{name} was not run")
        return results[0]

    return call
