"""Notices a loss that computes something for each row, which on padded rows is each sample."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from lockstep._model.info import is_pretrained

# The operations whose second argument is an axis that they reduce or scan.
_REDUCTIONS = {"sum", "mean", "any", "all", "max", "min", "amax", "amin", "argmax", "argmin"}
_REDUCTIONS |= {"prod", "std", "var", "median", "logsumexp", "count_nonzero", "cumsum", "cumprod"}


class RowReductions(TorchFunctionMode):
    """Watches a loss on one packed row of so many tokens, and passes over the models' own code.

    Attributes:
        found: The name of an operation that ran along the row, if any did.
    """

    def __init__(self, tokens: int) -> None:
        self.found: str | None = None
        self._shapes, self._depth = {(1, tokens), (1, tokens - 1)}, 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def count(module: nn.Module, _: Any, *output: Any) -> None:
            self._depth += is_pretrained(module) * (-1 if output else 1)

        with register_module_forward_pre_hook(count), register_module_forward_hook(count), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", None), kwargs or {}
        if name in _REDUCTIONS and not self._depth and args and isinstance(args[0], Tensor):
            axis = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
            axes = axis if isinstance(axis, tuple | list) else [axis]
            along = {each % args[0].ndim for each in axes if type(each) is int and args[0].ndim}
            if args[0].shape[:2] in self._shapes and 1 in along and 0 not in along:
                self.found = name
        return func(*args, **kwargs)
