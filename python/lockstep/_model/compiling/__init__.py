"""Keeps Lockstep's own Python out of the graphs that ``torch.compile`` builds.

That Python depends on a batch's layout, so a graph that contained it would be compiled again for
each batch. Code that runs before or after a model's layers is marked ``not_compiled``, and breaks
the graph. Code that runs inside a layer must not break the graph, and is an *opaque function*. The
compiler sees each call of such a function as one operator, and never looks inside.

``opaque``
    turns a call of a Python function into a call of that operator, while the compiler traces.
``operators``
    defines the operator and its gradient, which run the function when the graph runs.
``wrappers``
    makes the graph start at the model's backbone, after the hooks that would break it.
``handles``
    lets a tensor stand for a Python object, so that a graph can take the object as an input.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

# Under fullgraph=True, the compiler puts this reason in its error. torch 2.6 takes no reason.
_REASON: dict[str, Any] = {}
if "reason" in inspect.signature(torch.compiler.disable).parameters:
    _REASON["reason"] = (
        "Lockstep packs outside the graph; give fullgraph=True to each layer instead"
    )


def not_compiled(function: Function) -> Function:
    """Apply ``torch.compiler.disable`` to a function, and keep the function's type.

    Each call of the result breaks the compiled graph. A hook therefore first tests, in code that
    can be traced, whether it has anything to do, so that ordinary calls still compile whole.
    """
    return cast(Function, torch.compiler.disable(function, **_REASON))
