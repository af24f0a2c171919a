"""Finds a dataset's longest rows, so that the first step can plan and check for the whole run."""

from typing import Any

from lockstep._data.sources.survey import token_counts
from lockstep._upstream.trainer import training_collator


def longest_micro_batches(trainer: Any) -> list[Any]:
    """Return a micro-batch for each of the longest training rows, if those can be found quickly.

    A row may hold several sequences, such as a prompt and two completions. The rows are those with
    the most tokens in each sequence, and in all sequences together.
    """
    dataset, collator = trainer.train_dataset, trainer.data_collator
    # A collator of the user's own may keep state, which a further call would change.
    if getattr(collator, "__module__", "").partition(".")[0] not in (
        "transformers",
        "trl",
        "lockstep",
    ):
        return []
    counts = token_counts(dataset)
    totals = [sum(counts[1:], counts[0])] if counts else []
    numbers = sorted({int(tokens.argmax()) for tokens in (*counts, *totals)})
    return [training_collator(trainer)([dataset[number]]) for number in numbers]
