"""transformers.Trainer on Lockstep's batches."""

from lockstep._integrations.transformers.trainer import PackedTrainer

__all__ = ["PackedTrainer"]
