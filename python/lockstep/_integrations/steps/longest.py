"""Finds a dataset's longest rows, so that the first step can plan and check for the whole run."""

from typing import Any

from lockstep._data.sources.survey import token_counts
from lockstep._model.sandbox import fixed_random_state
from lockstep._upstream.trainer import training_collator


def longest_micro_batch(trainer: Any) -> Any:
    """Return a micro-batch of the longest training rows, or None if they cannot be found quickly.

    A row may hold several sequences, such as a prompt and two completions. The rows are those with
    the most tokens in each sequence, and in all sequences together.
    """
    dataset = trainer.train_dataset
    if not (counts := token_counts(dataset)):
        return None
    numbers = sorted({int(tokens.argmax()) for tokens in (*counts, sum(counts[1:], counts[0]))})
    with fixed_random_state():  # A collator may mask tokens at random.
        return training_collator(trainer)([dataset[number] for number in numbers])
