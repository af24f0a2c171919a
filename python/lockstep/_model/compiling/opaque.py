"""Python functions that a compiled graph calls as one operator, without looking inside.

The compiler traces all the code in this file.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.compiling import not_compiled
from lockstep._model.compiling.handles import module_handle, value_of
from lockstep._model.compiling.operators import CALL, CALL_RANDOM, register
from lockstep._upstream.torch.compiler import as_constant


class OpaqueFunction:
    """Wraps a function that takes a module, a layout and other arguments, and returns a tensor.

    The function runs as ordinary Python under ordinary autograd, each time that the graph runs. It
    must change none of its arguments, and the graph may run it again in the backward pass.

    Args:
        runs_children: Whether the function uses the weights of the module's children, and not only
            the module's own.
    """

    def __init__(self, function: Callable[..., Tensor], runs_children: bool) -> None:
        self._function, self._runs_children = function, runs_children
        self._name = register(function, self._trained_weights)

    def _trained_weights(self, module: nn.Module) -> list[Tensor]:
        weights = module.parameters(recurse=self._runs_children)
        return [weight for weight in weights if weight.requires_grad]

    def __call__(
        self,
        module: nn.Module,
        layout: Tensor,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        shape: Sequence[int],
        dtype: torch.dtype,
        is_random: bool,
    ) -> Tensor:
        """Add a call of the function to the graph that is being traced.

        Args:
            layout: The handle of the object that the function gets after the module.
            args: Tensors, numbers, strings, None, and tuples or lists of those. The first is a
                tensor. Any other object breaks the graph, as does a module without a handle.
            kwargs: More arguments of those types.
            shape: The shape of the function's result.
            dtype: The dtype to which the result is converted.
            is_random: Whether the function draws random numbers.
        """
        tensors: list[Tensor] = []
        arguments, handle = _as_text((args, kwargs), tensors), module_handle(module)
        weights = self._trained_weights(module) if torch.is_grad_enabled() else []
        if arguments is None or handle is None or _as_text(weights, tensors) is None:
            return _call_directly(self._function, module, layout, args, kwargs).to(dtype)
        casts = autocast_dtype(tensors[0])
        trained = [1 if torch.is_grad_enabled() and each.requires_grad else 0 for each in tensors]
        operator = CALL_RANDOM if is_random else CALL
        output: Tensor = operator(
            tensors, handle, layout, self._name, arguments, trained, casts, shape, dtype
        )[0]
        return output


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the dtype of the autocast on a tensor's device, or None if there is no autocast."""
    device = tensor.device.type
    casts = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if casts else None


@not_compiled
def _call_directly(
    function: Callable[..., Tensor],
    module: nn.Module,
    layout: Tensor,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Tensor:
    return function(module, value_of(layout), *args, **kwargs)


def _as_text(value: Any, tensors: list[Tensor]) -> str | None:
    """Write a value as a Python literal, or return None if that is impossible.

    Each tensor is written as ``...``, and appended to ``tensors``. A graph that holds this text
    means the same in any process, which the compiler's cache on disk relies on.
    """
    if isinstance(value, Tensor):
        tensors.append(value)
        return "..." if type(value) in (Tensor, nn.Parameter) else None
    if value is None or isinstance(value, str):
        return f"{value!r}"
    if isinstance(value, (bool, int, float)):
        return f"{as_constant(value)!r}".replace("inf", "1e999")
    if isinstance(value, dict):
        items = [(f"{name!r}:", _as_text(item, tensors)) for name, item in value.items()]
    elif isinstance(value, (tuple, list)):
        items = [("", _as_text(item, tensors)) for item in value]
    else:
        return None
    inside = ""
    for name, text in items:
        if text is None:
            return None
        inside += f"{name}{text},"
    return "{" + inside + "}" if isinstance(value, dict) else f"({inside})"
