"""Finds the parts of a training step that the user's own code has replaced."""

from collections.abc import Collection, Iterable
from typing import Any

from transformers import Seq2SeqTrainer, Trainer

from lockstep._upstream.trainer import LOSS_METHODS, SAMPLER_METHOD


def custom_loss(trainer: Any, loss_function: Any, known: Collection[type]) -> str | None:
    """Return the name of the user's code that computes the loss, or None if there is none.

    Args:
        trainer: The trainer, whose constructor need not have run.
        loss_function: Its ``compute_loss_func``.
        known: Classes from other libraries whose overrides do not count.
    """
    if loss_function is not None:
        return "compute_loss_func"
    if "compute_loss" in vars(trainer):
        return "compute_loss"
    return _first_override(type(trainer).__mro__, LOSS_METHODS, known)


def custom_batching(trainer: Any, known: Collection[type]) -> str | None:
    """Return the name of a method that chooses batches and that the loader would bypass, or None.

    A class that comes before PackedTrainer in the order of bases is not bypassed, since its
    ``get_train_dataloader`` runs first. A custom sampler is bypassed wherever it is defined.
    """
    classes = type(trainer).__mro__
    last_of_ours = max(index for index, base in enumerate(classes) if _is_from_lockstep(base))
    methods = "get_train_dataloader", "get_batch_samples"
    bypassed = _first_override(classes[last_of_ours:], methods, known)
    return bypassed or _first_override(classes, [SAMPLER_METHOD], known)


def _first_override(
    classes: Iterable[type], methods: Iterable[str], known: Collection[type]
) -> str | None:
    known = {Trainer, Seq2SeqTrainer, *known}
    unknown = [base for base in classes if base not in known and not _is_from_lockstep(base)]
    for method in methods:
        for base in unknown:
            if method in vars(base):
                return f"{base.__name__}.{method}"
    return None


def _is_from_lockstep(base: type) -> bool:
    return base.__module__.startswith("lockstep.")
