"""Notices when a loss reads the outputs at padding, which a packed call does not compute."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.info import ModelInfo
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
        "does; to train on them, use neither pack_model nor PackedTrainer, which calls it"
    )


def watching_padding(model: nn.Module, action: Callable[[], None]) -> AbstractContextManager[None]:
    """Within a block, call ``action`` if a loss reads the padding of a model that is not packed."""
    # Even a gradient as small as a rounding error counts. A distillation loss has no larger one
    # while the student still equals its teacher.
    return _at_padding([model], partial(on_gradient_at_padding, action=action, negligible=0))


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
            action(output[0], mask == 0)

    with contextlib.ExitStack() as hooks:
        for backbone in {info.backbone for info in map(ModelInfo, models) if info.core}:
            hooks.enter_context(backbone.register_forward_hook(after, with_kwargs=True))
        yield
