"""``transformers.Trainer`` on Lockstep's batches.

A PackedTrainer trains in one of two ways, and ``choosing`` decides which:

on the loader's batches
    A ``PackedLoader`` decides the batches and the steps. This is the usual way.
on Trainer's own micro-batches
    Trainer makes its padded batches as always, and ``pack_model`` speeds up each call of the model.
    This is for a *custom loss*, one that the user wrote, that would change on the loader's batches.
"""

from lockstep._integrations.transformers.trainer import PackedTrainer

__all__ = ["PackedTrainer"]
