"""Notices when a loss reads the outputs at padding, which a packed call does not compute."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._model.info import ModelInfo

_NEGLIGIBLE = 1e-5  # of the whole gradient


def on_reading(
    states: Tensor, padding: Tensor, action: Callable[[], None], negligible: float = _NEGLIGIBLE
) -> None:
    """Call ``action`` in the backward pass, if the loss depends on the states at some tokens."""

    def look(gradient: Tensor) -> None:
        sizes = torch.linalg.vector_norm(gradient.reshape(padding.numel(), -1), dim=1).float()
        sizes = sizes.nan_to_num(0, 0)  # float16 overflows now and then, and that step is skipped
        if (sizes * padding.flatten().to(sizes.device)).norm() > negligible * sizes.norm():
            action()

    if states.requires_grad:
        states.register_hook(look)


def refuse_reading() -> None:
    raise RuntimeError(
        "the loss depends on the model's outputs at padding, which pack_model does not compute\n"
        "hint: leave the tokens whose attention_mask is 0 out of the loss, as a label of -100 "
        "does; to train on them, use neither pack_model nor PackedTrainer, which calls it"
    )


def watching_padding(model: nn.Module, action: Callable[[], None]) -> AbstractContextManager[None]:
    """Call ``action`` if the loss reads padding, in a model that has not been packed."""
    # Even rounding counts, which is all that a teacher leaves while it equals its student.
    return _at_padding([model], partial(on_reading, action=action, negligible=0))


def changing_padding(models: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Give some models' last hidden states other values at padding, in calls without gradients."""

    def change(states: Tensor, padding: Tensor) -> None:
        states[padding.to(states.device)] *= -2

    return _at_padding(models, change)


@contextlib.contextmanager
def _at_padding(
    models: Iterable[nn.Module], action: Callable[[Tensor, Tensor], None]
) -> Iterator[None]:
    def after(module: nn.Module, args: Any, kwargs: Mapping[str, Any], output: Any) -> None:
        mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
        if isinstance(mask, Tensor) and mask.shape == output[0].shape[:2]:
            action(output[0], mask == 0)

    with contextlib.ExitStack() as hooks:
        for backbone in {info.backbone for info in map(ModelInfo, models) if info.core}:
            hooks.enter_context(backbone.register_forward_hook(after, with_kwargs=True))
        yield
