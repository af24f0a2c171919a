"""Finds the parts of a training step that the user's own code has replaced."""

from collections.abc import Collection, Iterable
from typing import Any

from transformers import Seq2SeqTrainer, Trainer

from lockstep._upstream.trainer import SAMPLER_METHOD


def custom_batching(trainer: Any, known: Collection[type]) -> str | None:
    """Return the name of a method that chooses batches and that the loader would bypass, or None.

    A class that comes before PackedTrainer in the order of bases is not bypassed, since its
    ``get_train_dataloader`` runs first. A custom sampler is bypassed wherever it is defined.
    """
    classes = type(trainer).__mro__
    last_of_ours = max(index for index, base in enumerate(classes) if _is_from_lockstep(base))
    methods = "get_train_dataloader", "get_batch_samples"
    bypassed = first_override(classes[last_of_ours:], methods, known)
    return bypassed or first_override(classes, [SAMPLER_METHOD], known)


def first_override(
    classes: Iterable[type], methods: Iterable[str], known: Collection[type]
) -> str | None:
    """Return the name of the first of some methods that one of the user's classes defines."""
    known = {Trainer, Seq2SeqTrainer, *known}
    unknown = [base for base in classes if base not in known and not _is_from_lockstep(base)]
    for method in methods:
        for base in unknown:
            if method in vars(base):
                return f"{base.__name__}.{method}"
    return None


def _is_from_lockstep(base: type) -> bool:
    return base.__module__.startswith("lockstep.")
