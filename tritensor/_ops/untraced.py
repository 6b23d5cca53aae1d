"""Keeping Dynamo out of code that handles addresses. It would turn NumPy's calls into torch's, and its caches off."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar, cast

from tritensor._arrays import kinds

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def under_dynamo() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and (torch.compiler.is_dynamo_compiling() or kinds.torch_internals().dynamo_is_watching())


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As `torch.compiler.disable`, which cannot be applied before torch is imported."""

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not under_dynamo():
            return function(*args, **kwargs)
        return cast(Result, sys.modules["torch"].compiler.disable(function)(*args, **kwargs))

    # Dynamo limits how often it traces each code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return wraps(function)(call)
