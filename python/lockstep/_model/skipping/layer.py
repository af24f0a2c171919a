"""The hooks that give only the chosen tokens to the modules after the last attention.

Of all the modules in a layer, only the attention module receives the mask that holds the choice.
Its hook passes the choice on to the hooks of the later modules, and the last of those drops it. All
of this happens again, on whichever thread, if the layer is recomputed in the backward pass.

A compiled layer gives all tokens to its modules. The compiler allows no side effect inside a
checkpoint, and the last layer could not share the graph of the other layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.attention.chosen import ChosenTokens, LastLayer
from lockstep._model.attention.masks import LayerMask
from lockstep._model.call_state import CallState, install_once
from lockstep._model.compiling import not_compiled

_chosen = CallState[ChosenTokens]()


def install_hooks(layer: LastLayer) -> None:
    """Put the hooks on a layer. They stay there, and do nothing in a call without a choice."""
    install_once(layer.attention, _before_attention, before=True, with_kwargs=True)
    for module in layer.modules:
        # These two enclose the hooks with which tensor parallelism converts inputs and outputs.
        install_once(module, _before_module, before=True, prepend=True)
        install_once(module, _after_module, before=False, always_call=True)


def forget_choice() -> None:
    """Drop the choice that a call of the layer has left behind because it raised an error."""
    _chosen.take()


def token_dimension(value: Tensor, tokens: int) -> int | None:
    """Return the dimension that counts a row's tokens, if a tensor has a value for each token."""
    if type(value) is not Tensor:  # A DTensor may be sharded along that dimension.
        return None
    if value.shape[:2] == (1, tokens):
        return 1
    return 0 if value.shape[:1] == (tokens,) else None


# torch.compile traces these three hooks, and they then add no graph break.


def _before_attention(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    chosen = None
    for value in () if torch.compiler.is_compiling() else (*args, *kwargs.values()):
        if isinstance(value, LayerMask):
            chosen = value.row.chosen
    if chosen is not None or _chosen.in_use:
        _begin(module, chosen)


def _before_module(module: nn.Module, args: Any) -> Any:
    return _pick(module, args) if _chosen.in_use else None


def _after_module(module: nn.Module, args: Any, output: Any) -> Any:
    return _put_back(module, output) if _chosen.in_use else None


@not_compiled
def _begin(attention: nn.Module, chosen: ChosenTokens | None) -> None:
    forget_choice()
    if chosen and chosen.layer.attention is attention and chosen.layer.modules:
        _chosen.put(chosen)


@not_compiled
def _pick(module: nn.Module, args: Any) -> Any:
    chosen = _chosen.get()
    if chosen is None or module not in chosen.layer.modules:
        return None
    return _change_tensors(args, chosen.row_length, chosen.pick)


@not_compiled
def _put_back(module: nn.Module, output: Any) -> Any:
    chosen = _chosen.get()
    if chosen is None or module not in chosen.layer.modules:
        return None
    # There is no output after an error, such as the one by which checkpointing ends a recomputation
    # as soon as it has the last tensor that it needs.
    if output is None or module is chosen.layer.modules[-1]:
        forget_choice()
    return _change_tensors(output, len(chosen.indices), chosen.put_back)


def _change_tensors(value: Any, tokens: int, change: Callable[[Tensor, int], Tensor]) -> Any:
    """Apply ``change`` to a tensor, or to those in a tuple, along the dimension of the tokens."""
    if isinstance(value, tuple):
        return tuple(_change_tensors(item, tokens, change) for item in value)
    if not isinstance(value, Tensor):
        return value
    if (dim := token_dimension(value, tokens)) is None:
        raise NotImplementedError("a tensor in the last layer does not line up with the tokens")
    return change(value, dim)
