"""Notices where one call of a model ends and the next begins, which is where a trace ends."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

_Forward = Callable[..., Any]

# This tracker is never entered, so it installs no hooks. It is PyTorch's public way to ask whether
# a backward pass is running.
_AUTOGRAD = ModuleTracker()


class CallCounter:
    """Counts the calls of a model, or of its submodules, that come from outside the model.

    Submodules count because ``generate`` calls an encoder by itself. Separate submodules that are
    called one after the other, such as the layers in a user's own loop, count as one call.

    The counter wraps each ``forward`` method. Hooks would not do: they miss Ctrl-C and PEFT's
    direct calls of ``forward``, and they turn off PyTorch's fused transformer layer.

    Args:
        around: Returns a context in which each call from outside the model runs.
    """

    def __init__(self, around: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        self.count = 0
        self._around = around
        self._called: list[str] = []  # The name prefixes of the modules in the current call.
        self._inside = False

    def watch(self, model: torch.nn.Module) -> None:
        """Start to count the calls of a model, and of each of its submodules that has children."""
        for name, module in model.named_modules():
            if module is model or any(True for _ in module.children()):
                prefix = f"{name}." if name else ""
                counted = functools.partial(self._call, prefix, module.forward)
                module.forward = functools.update_wrapper(counted, module.forward)

    def _call(self, prefix: str, forward: _Forward, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            # Compiled kernels would need the weights' memory, so the model runs eagerly. A
            # decorator would import the compiler, which is slow, even if nothing is compiled.
            return torch.compiler.disable(self._call)(prefix, forward, *args, **kwargs)
        # A call during a backward pass is a recomputation by gradient checkpointing.
        if self._inside or _AUTOGRAD.is_bw:
            return forward(*args, **kwargs)
        # A new call begins when a module runs again, by itself or as a part of another module.
        if any(prefix.startswith(other) or other.startswith(prefix) for other in self._called):
            self._called = []
        if not self._called:
            self.count += 1
        self._called.append(prefix)
        try:
            self._inside = True
            with self._around():
                return forward(*args, **kwargs)
        finally:
            self._inside = False
