"""Detects a loss that reduces each row of a batch, because it takes a row to be one sample."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from lockstep._upstream.transformers_loading import is_transformers_model

# The operations whose second argument is an axis that they reduce or scan.
_REDUCTIONS = {"sum", "mean", "any", "all", "max", "min", "amax", "amin", "argmax", "argmin"}
_REDUCTIONS |= {"prod", "std", "var", "median", "logsumexp", "count_nonzero", "cumsum", "cumprod"}


class RowReductions(TorchFunctionMode):
    """Watches the torch operations of a loss on one packed row, but not those inside a model.

    Args:
        tokens: The length of the packed row.

    Attributes:
        found: The name of an operation that reduced along the row but not over the rows, if any.
    """

    def __init__(self, tokens: int) -> None:
        self.found: str | None = None
        self._shapes = {(1, tokens), (1, tokens - 1)}  # Shifting the labels drops one token.
        self._models_running = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the operations inside the block."""

        def enter(module: nn.Module, args: Any) -> None:
            self._models_running += is_transformers_model(module)

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            self._models_running -= is_transformers_model(module)

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", None), kwargs or {}
        if name in _REDUCTIONS and not self._models_running and self._is_along_row(args, kwargs):
            self.found = name
        return func(*args, **kwargs)

    def _is_along_row(self, args: Any, kwargs: Any) -> bool:
        if not (args and isinstance(args[0], Tensor) and args[0].shape[:2] in self._shapes):
            return False
        given = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
        listed = given if isinstance(given, tuple | list) else [given]
        axes = {axis % args[0].ndim for axis in listed if type(axis) is int}
        return 1 in axes and 0 not in axes
