"""Keeping `torch.compile` out of code that hands addresses to kernels.

Where it breaks a graph it drops the variables that are not read again, and so frees their memory.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch._compile import _disable_dynamo

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without the seconds that importing the compiler takes."""
    disabled = _disable_dynamo(function)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call
