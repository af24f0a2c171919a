"""Runs a frozen model on many batches for the loads of one."""

import contextvars
import functools
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from lockstep._model.info import is_pretrained
from lockstep._model.segments import segments_in
from lockstep._offload import convoy


def score(
    model: nn.Module, batches: Iterable[Any], function: Callable[[Any, Any], Any] | None = None
) -> list[Any]:
    """Return ``[function(model, batch) for batch in batches]``, loading each weight once.

    The batches go through an offloaded model side by side, without gradients, so all their
    activations are in memory at once. Any other model runs them in turn.

    Args:
        function: Such as ``lockstep.log_probs``. By default a mapping is the model's keyword
            arguments, and any other batch its one argument.
    """
    if isinstance(batches, Mapping | torch.Tensor):
        raise TypeError("batches is a single batch\nhint: pass a list of them")
    batches = list(batches)
    calls = [functools.partial(function or _call, model, batch) for batch in batches]
    with torch.no_grad():
        offloaded = any("offload_stats" in vars(part) for part in model.modules())
        if offloaded and len(calls) > 1 and not any(map(_needs_other_ranks, batches)):
            return convoy.run([_with_modes(call) for call in calls], _SharedModel(model))
        return [call() for call in calls]


def _needs_other_ranks(batch: Any) -> bool:
    """Side by side, ranks might reach such batches' exchanges in different orders."""
    segments = segments_in(batch)
    return segments is not None and segments.exchanges


def _call(model: nn.Module, batch: Any) -> Any:
    return model(**batch) if isinstance(batch, Mapping) else model(batch)


class _SharedModel:
    """Notices what a call keeps on a model: an attribute, a hook, a parametrization.

    Another call would read that, so none may run until it is gone.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        pretrained: list[Any] = list(filter(is_pretrained, modules))
        heads = {module.get_output_embeddings() for module in pretrained}
        self._attributes = [vars(each) for each in (*modules, *(m.config for m in pretrained))]
        self._attributes += [module._buffers for module in modules if module._buffers]
        self._registries: list[Sized] = [module._modules for module in modules]
        # Here Lockstep itself adds hooks for a call, which leave other threads alone.
        self._mixed: list[Mapping[int, Any]] = []
        for module in modules:
            hooks = module._forward_hooks, module._forward_pre_hooks
            if module in heads or is_pretrained(module):
                self._mixed += hooks
            else:
                self._registries += hooks
        self.settle()

    def settle(self) -> None:
        self._settled = self._counts(), list(map(dict, self._attributes))

    def _counts(self) -> list[int]:
        homes = [
            getattr(hook, "__module__", "") for hooks in self._mixed for hook in hooks.values()
        ]
        return [
            *map(len, self._registries),
            sum(not home.startswith("lockstep.") for home in homes),
        ]

    def is_settled(self) -> bool:
        """This runs at every step of every call. Values that are identical are not compared."""
        try:
            return (self._counts(), self._attributes) == self._settled
        except (RuntimeError, ValueError):  # another tensor or array has no one truth value
            return False


def _with_modes(call: Callable[[], Any]) -> Callable[[], Any]:
    """Return a call that has, on any thread, the settings that PyTorch keeps for this one."""
    inference, threads = torch.is_inference_mode_enabled(), torch.get_num_threads()
    casts = {
        d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)
    }
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run() -> Any:
        torch.set_num_threads(threads)
        if stream:
            torch.cuda.set_stream(stream)  # and its device
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode() if inference else torch.no_grad())
            for device, dtype in casts.items():
                stack.enter_context(torch.autocast(device, dtype))
            return call()

    return functools.partial(contextvars.copy_context().run, run)
