"""Computes the scores of calls that need no gradients, on the packed batches of all ranks."""

from collections.abc import Sequence
from typing import Any

import torch

from lockstep import score
from lockstep._integrations.steps.calls import ModelCall
from lockstep._integrations.steps.heads import Batch, Head
from lockstep._integrations.steps.samples import Samples, Scores, sample_numbers

# How many batches go through an offloaded model together. They share each load of a weight, but
# their activations are all in memory at once. The number is a compromise, and was not measured.
_BATCHES_PER_LOAD = 8


def samples_of(calls: Sequence[ModelCall], head: Head) -> Samples:
    """Return the samples of some calls, without the tokens that no score depends on."""
    return Samples(calls, keeps_all_tokens=calls[0].has_router_loss or not head.scores_labels)


def scores_without_gradients(
    head: Head, model: Any, samples: Samples, batches: list[Batch], accelerator: Any
) -> Scores:
    """Run a model on this rank's batches, and return the scores of all ranks' samples."""
    by_label, scores = samples.by_label(), Scores()

    def score_batch(model: Any, batch: Batch) -> Scores:
        own = samples.pick(by_label, sample_numbers(batch))
        return head.score(model, samples.calls[0], batch, own)

    for first in range(0, len(batches), _BATCHES_PER_LOAD):
        some = batches[first : first + _BATCHES_PER_LOAD]
        for batch, of_batch in zip(some, score(model, some, score_batch), strict=True):
            samples.store(scores, sample_numbers(batch), of_batch)
    return summed_over_ranks([scores], accelerator)[0]


def summed_over_ranks(parts: Sequence[Scores], accelerator: Any) -> Sequence[Scores]:
    """Combine all ranks' scores in one collective. Each rank has zeros for the others' samples."""
    if accelerator.num_processes == 1:
        return parts
    tensors = [values for scores in parts for values in scores.values()]
    total = accelerator.reduce(torch.cat([values.flatten() for values in tensors]), "sum")
    sums = iter(total.split([values.numel() for values in tensors]))
    return [{name: next(sums).view_as(scores[name]) for name in scores} for scores in parts]
