"""Tells which parts of a training step a subclass of Trainer has replaced."""

from collections.abc import Iterable
from typing import Any

# The classes whose training step is known to give the mean loss over a batch's labels.
_KNOWN = "transformers.trainer", "transformers.trainer_seq2seq", "trl.trainer.sft_trainer"


def own_loss(trainer: Any, loss_function: Any) -> str | None:
    """Name the user's code that computes the loss, if there is any."""
    if loss_function is not None:
        return "compute_loss_func"
    if "compute_loss" in vars(trainer):
        return "compute_loss"
    return _override(type(trainer).__mro__, ("compute_loss", "training_step", "_prepare_inputs"))


def own_batches(trainer: Any) -> str | None:
    """Name a method that chooses the training batches, and that PackedTrainer would pass over."""
    classes = type(trainer).__mro__
    ours = max(i for i, kind in enumerate(classes) if _is_ours(kind))
    passed_over = _override(classes[ours:], ("get_train_dataloader", "get_batch_samples"))
    return passed_over or _override(classes, ("_get_train_sampler",))


def _override(classes: Iterable[type], methods: Iterable[str]) -> str | None:
    unknown = [kind for kind in classes if kind.__module__ not in _KNOWN and not _is_ours(kind)]
    names = (
        f"{kind.__name__}.{name}" for name in methods for kind in unknown if name in vars(kind)
    )
    return next(names, None)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("lockstep.")
