"""Notices when a loss reads the outputs at padding, which a packed call does not compute."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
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
        "does; to train on them, leave out pack_model"
    )


@contextlib.contextmanager
def watching_padding(model: nn.Module, action: Callable[[], None]) -> Iterator[None]:
    """Call ``action`` if the loss reads padding, in a model that has not been packed."""

    def after(module: nn.Module, args: Any, kwargs: Mapping[str, Any], output: Any) -> None:
        mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
        if isinstance(mask, Tensor) and mask.shape == output[0].shape[:2]:
            # Even rounding counts, which is all that a teacher leaves while it equals its student.
            on_reading(output[0], mask == 0, action, negligible=0)

    info = ModelInfo(model)
    with contextlib.ExitStack() as hooks:
        if info.core:
            hooks.enter_context(info.backbone.register_forward_hook(after, with_kwargs=True))
        yield
