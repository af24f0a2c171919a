"""Lets a compiled graph run a mixer as one operator, so that the mixer's layer has no graph break.

A hook cannot keep a module's forward method from being traced. Each mixer therefore gets a
``CompiledForward`` in its first packed call. While the compiler traces, the mixer's hook only adds
the handle of the layout to the call's arguments, and the ``CompiledForward`` passes the call to the
operator. A call without that argument goes to the module's own forward method.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.attention.layer import FOR_THE_LOSS
from lockstep._model.attention.masks import LayoutMask
from lockstep._model.compiling import not_compiled
from lockstep._model.compiling.handles import value_of
from lockstep._model.compiling.opaque import OpaqueFunction, autocast_dtype

LAYOUT_ARGUMENT = "lockstep_layout"


class _Current(threading.local):
    """What traced code knows of this thread's call. It cannot read a ``CallState``.

    Attributes:
        layout: The handle of the call's row and of the row's length. This is None outside a packed
            call, and while a mixer runs.
    """

    def __init__(self) -> None:
        # torch 2.6 would trace a default on the class in place of the thread's value.
        self.layout: Tensor | None = None


current = _Current()


class CompiledForward:
    """Takes the place of the forward method of a mixer.

    Attributes:
        run_packed: A function that runs the mixer, given the module, the row with its length, and
            the arguments.
        suits_operator: Whether the mixer returns nothing but a tensor like its first argument, and
            holds all its weights. Any other mixer breaks the graph, and is not compiled.
    """

    def __init__(
        self, module: nn.Module, run_packed: Callable[..., Any], suits_operator: bool
    ) -> None:
        self.run_packed, self.suits_operator, self._module = run_packed, suits_operator, module
        self._replaced: Callable[..., Any] | None = vars(module).get("forward")
        vars(module)["forward"] = self

    def remove(self) -> None:
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            if self._replaced:
                vars(self._module)["forward"] = self._replaced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if LAYOUT_ARGUMENT not in kwargs:
            if self._replaced:
                return self._replaced(*args, **kwargs)
            return type(module).forward(module, *args, **kwargs)
        unwanted = LAYOUT_ARGUMENT, *FOR_THE_LOSS
        options = {name: kwargs[name] for name in kwargs if name not in unwanted}
        if not self.suits_operator:
            return self._run_outside_graph(kwargs[LAYOUT_ARGUMENT], args, options)
        # The operator takes plain tensors. A packed row has no padding for a mask to hide.
        args = tuple(map(_without_layout, args))
        options = {name: _without_layout(value) for name, value in options.items()}
        states = first_argument(args, options)
        result = states.shape, autocast_dtype(states) or states.dtype
        return _opaque_mixer(
            module, kwargs[LAYOUT_ARGUMENT], args, options, *result, is_random=module.training
        )

    @not_compiled
    def _run_outside_graph(self, layout: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.run_packed(self._module, value_of(layout), *args, **kwargs)


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a call's first argument, whether it is passed by position or by name."""
    return args[0] if args else kwargs[next(iter(kwargs))]


def _without_layout(value: Any) -> Any:
    if isinstance(value, LayoutMask):
        return torch.ones(value.shape, dtype=value.dtype, device=value.device)
    return value


def _run_in_graph(module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    forward: CompiledForward = vars(module)["forward"]
    output: Tensor = forward.run_packed(module, *args, **kwargs)
    return output


_opaque_mixer = OpaqueFunction(_run_in_graph, runs_children=True)
