"""Undocumented names and patches of accelerate, tested with 1.10 and 1.16."""

import contextlib
from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin

from lockstep._upstream import require
from lockstep._upstream.attributes import temporarily


@contextlib.contextmanager
def leaving_unprepared(kept: object) -> Iterator[None]:
    """Have every ``Accelerator.prepare_model`` return one model as it is, without moving it.

    A trainer creates its accelerator and prepares its reference model in one constructor, so the
    patch has to be on the class.
    """
    prepare = Accelerator.prepare_model

    def prepare_others(accelerator: Accelerator, model: Any, *args: Any, **kwargs: Any) -> Any:
        return model if model is kept else prepare(accelerator, model, *args, **kwargs)

    with temporarily(Accelerator, prepare_model=prepare_others):
        yield


def syncs_each_batch(accelerator: Accelerator) -> bool:
    """Return whether the user asked for gradients to be reduced after every micro-batch."""
    require(GradientAccumulationPlugin, "sync_each_batch")
    # The dictionary holds only the options whose value is not the default.
    return bool(accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"))
