"""Private names of torch.compile. Tested with torch 2.6 to 2.16."""

import sys
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

_TRACES_GUARD_SCALAR = torch.__version__ >= "2.11"

NOT_IN_CUDA_GRAPHS = (torch.Tag.cudagraph_unsafe,) if torch.__version__ >= "2.8" else ()
"""The tags that keep an operator out of CUDA graphs.

Older releases have no such tag. They use no CUDA graph for a graph that has an input on the CPU.
"""


def uncompiled(value: Any) -> Any:
    """Return the module that ``torch.compile`` has wrapped, or any other value as it is."""
    dynamo = sys.modules.get("torch._dynamo")  # Nothing has been compiled unless it is imported.
    return value._orig_mod if dynamo and isinstance(value, dynamo.OptimizedModule) else value


def is_inside_compiled_call() -> bool:
    """Report whether the compiler traces the caller, or would trace a function that it calls.

    ``torch.compiler.is_compiling`` is false in a function that the compiler has passed over.
    """
    if torch.compiler.is_compiling():
        return True
    callback = set_eval_frame(None)  # torch 2.6 has no function that only reads the callback.
    set_eval_frame(callback)
    return callback is not None


def start_no_graph_in(function: Any) -> None:
    """Have the compiler pass over a Python function, and compile the functions that it calls.

    Unlike ``torch.compiler.disable``, this does not break a graph that has started further out.
    """
    from torch._dynamo.eval_frame import skip_code

    for each in (function, type(function).__call__):  # The function may be a callable object.
        if code := getattr(each, "__code__", None):
            skip_code(code)


def allow_any_size(tensor: torch.Tensor, dim: int) -> None:
    """Have the first graph that takes a tensor accept any size in a dimension, if it can."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, dim)


def as_constant(number: float) -> float:
    """Make traced code read a number's value, where the compiler might keep it symbolic.

    Older releases cannot trace ``guard_scalar``. They break the graph on a symbolic number instead.
    """
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    value: float = guard_scalar(number) if _TRACES_GUARD_SCALAR else number
    return value


def allow_subclasses_as_inputs() -> None:
    """Let a compiled graph compute with a tensor subclass that has no ``__torch_dispatch__``.

    On a graph's first run, torch 2.11 looks for custom operators that return their inputs, in a
    mode that fails on such a subclass. This turns that search off. torch 2.16 has no such fault.
    """
    from torch._functorch import config

    if torch.__version__ < "2.16" and hasattr(config, "check_custom_op_aliasing"):
        config.check_custom_op_aliasing = False
