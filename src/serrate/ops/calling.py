"""How the operators on sequences reach a back end, eagerly and under `torch.compile`."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from serrate.kernels.devices import has_triton
from serrate.kernels.dispatch import processor_features
from serrate.shapes import check_sizes

Function = TypeVar("Function", bound=Callable[..., Any])


def opaque(fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make a function one `torch.library` op to the compiler; `fake` gives its results' shapes.

    Eager code calls it directly, as an op's first dispatch would import the compiler. Autocast is
    off within it.
    """

    def define(function: Function) -> Function:
        @wraps(function)
        def exact(*arguments: Any) -> Any:
            device = arguments[0].device.type
            if not torch.is_autocast_enabled(device):
                return function(*arguments)
            with torch.autocast(device, enabled=False):
                return function(*arguments)

        name = f"serrate::{function.__name__.lstrip('_')}"
        op = torch.library.custom_op(name, exact, mutates_args=(), tags=torch.Tag.cudagraph_unsafe)
        op.register_fake(fake)

        def call(*arguments: Any) -> Any:
            return (op if torch.compiler.is_compiling() else exact)(*arguments)

        return cast(Function, call)

    return define


def kernels(name: str, tensor: Tensor) -> Any:
    """The module that does, for such a tensor, what `kernels.reference.<name>` does."""
    return import_module(f"serrate.kernels.{_package(name, tensor)}.{name}")


def _package(name: str, tensor: Tensor) -> str:
    if tensor.dtype != torch.float32 and name != "runs":  # Runs of any type can be copied.
        return "reference"
    if tensor.is_cpu and {"avx2", "fma"} <= processor_features():
        return "cpu.jagged"
    return "cuda.jagged" if tensor.is_cuda and has_triton() else "reference"


def size_from(number: Tensor, least: int = 0) -> int:
    """A size that depends on the data, in a way that can be traced."""
    size: Any = number.item()
    if torch.compiler.is_exporting():
        check_sizes(size >= least)
    return cast(int, size)


def widened(tensor: Tensor, like: Tensor) -> Tensor:
    """Sums are in float32, unless `like` is float64."""
    return tensor.to(torch.promote_types(like.dtype, torch.float32))
