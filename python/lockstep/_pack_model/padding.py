"""Notices when a loss reads the outputs at padding, which a packed call does not compute."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.info import ModelInfo
from lockstep._pack_model.shadow import Shadows
from lockstep._upstream.torch.autograd import after_backward

# The gradient at padding is ignored if it is at most this part of the whole gradient.
_NEGLIGIBLE = 1e-5


def on_gradient_at_padding(
    states: Tensor, is_padding: Tensor, action: Callable[[], None], negligible: float = _NEGLIGIBLE
) -> None:
    """Call ``action`` when the backward pass ends if the loss depends on the states at padding."""

    def inspect(gradient: Tensor) -> None:
        sizes = torch.linalg.vector_norm(gradient.reshape(is_padding.numel(), -1), dim=1).float()
        sizes = sizes.nan_to_num(0, 0)  # If float16 overflows, the optimizer skips the step anyway.
        at_padding = (sizes * is_padding.flatten().to(sizes.device)).norm()
        is_read = _read_later(at_padding > negligible * sizes.norm())
        after_backward(lambda: action() if is_read() else None)

    if states.requires_grad:
        states.register_hook(inspect)


def _read_later(flag: Tensor) -> Callable[[], bool]:
    """Return a function that reads a flag, and waits for no work that a GPU was given afterwards.

    Reading the flag at once would leave the GPU without queued work as the backward pass begins.
    """
    if not flag.is_cuda:
        return lambda: bool(flag)
    copy = flag.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(flag.device).record_event()

    def read() -> bool:
        copied.synchronize()
        return bool(copy)

    return read


def refuse_gradient_at_padding() -> None:
    raise RuntimeError(
        "the loss depends on the model's outputs at padding, which pack_model does not compute\n"
        "hint: leave the tokens whose attention_mask is 0 out of the loss, as a label of -100 "
        "does; to train on them, use neither pack_model nor Lockstep's trainers, which call it"
    )


@contextlib.contextmanager
def watching_padding(models: Iterable[nn.Module], action: Callable[[], None]) -> Iterator[None]:
    """Within a block, call ``action`` if a loss or a metric reads some unpacked models' padding."""
    shadows = Shadows(action)
    # Each call's states change by another factor, or a student would still equal its teacher.
    factors = itertools.count(-2, -1)

    def watch(states: Tensor, is_padding: Tensor) -> None:
        # A gradient also shows what a fused kernel reads. Even a rounding error counts here.
        on_gradient_at_padding(states, is_padding, action, negligible=0)
        shadows.change(states, is_padding, next(factors))

    with _at_padding(models, watch), torch.compiler.set_stance("force_eager"), shadows:
        yield


def changing_padding(models: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Within a block without gradients, change some models' last hidden states at padding."""

    def change(states: Tensor, is_padding: Tensor) -> None:
        states[is_padding.to(states.device)] *= -2

    return _at_padding(models, change)


@contextlib.contextmanager
def _at_padding(
    models: Iterable[nn.Module], action: Callable[[Tensor, Tensor], None]
) -> Iterator[None]:
    """After each call of a backbone, pass its hidden states and its padding to ``action``."""

    def after(module: nn.Module, args: Any, kwargs: Mapping[str, Any], output: Any) -> None:
        mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
        if isinstance(mask, Tensor) and mask.shape == output[0].shape[:2]:
            earlier = output.get("hidden_states") if isinstance(output, Mapping) else None
            for states in dict.fromkeys([output[0], *(earlier or ())]):
                action(states, mask == 0)

    with contextlib.ExitStack() as hooks:
        for backbone in {info.backbone for info in map(ModelInfo, models) if info.core}:
            hooks.enter_context(backbone.register_forward_hook(after, with_kwargs=True))
        yield
