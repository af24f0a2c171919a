"""Keeps Lockstep's own Python out of the graphs that ``torch.compile`` builds."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def not_compiled(function: Function) -> Function:
    """Apply ``torch.compiler.disable`` to a function, and keep the function's type.

    Each call of the result breaks the compiled graph. A hook therefore first tests, in code that
    can be traced, whether it has anything to do, so that ordinary calls still compile whole.
    """
    return cast(Function, torch.compiler.disable(function))
