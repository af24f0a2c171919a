"""Notices where one call of a model ends and the next begins."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, quick to import

_Forward = Callable[..., Any]


class Calls:
    """Counts the calls of a model or its parts that come from outside it.

    Parts count because ``generate`` calls an encoder by itself. Separate parts that are called one
    after the other, such as layers in a user's own loop, count as one call.

    This wraps ``forward``, since hooks miss Ctrl-C and PEFT's direct calls, and turn off
    PyTorch's fused transformer layer.
    """

    def __init__(self) -> None:
        self.count = 0
        self._parts: list[str] = []  # that the current call has run, each name ending in a dot
        self._inside = False

    def watch(self, model: torch.nn.Module) -> None:
        for name, module in model.named_modules():
            if module is model or any(True for _ in module.children()):
                counted = functools.partial(self._call, name and f"{name}.", module.forward)
                module.forward = functools.update_wrapper(counted, module.forward)

    def _call(self, part: str, forward: _Forward, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._call_eagerly(part, forward, *args, **kwargs)
        # A call during a backward pass is gradient checkpointing's.
        if self._inside or torch._C._current_graph_task_id() != -1:
            return forward(*args, **kwargs)
        if any(part.startswith(other) or other.startswith(part) for other in self._parts):
            self._parts = []
        if not self._parts:
            self.count += 1
        self._parts.append(part)
        try:
            self._inside = True
            return forward(*args, **kwargs)
        finally:
            self._inside = False

    @_disable_dynamo
    def _call_eagerly(self, part: str, forward: _Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Keep torch.compile out: its kernels would look for memory behind the weights."""
        return self._call(part, forward, *args, **kwargs)
