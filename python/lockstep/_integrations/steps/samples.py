"""The samples of many calls, and where each sample's scores lie among the scores of all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep._integrations.steps.calls import ModelCall
from lockstep._integrations.steps.images import row_inputs, stand_ins
from lockstep._model.images.image import Image
from lockstep._model.segments import Indices, join_ranges
from lockstep._model.targets import IGNORE_INDEX

# Scores by their name. Each tensor has an entry for each label, with the samples end to end. The
# tensors whose names are in BY_SAMPLE have an entry for each sample instead.
Scores = dict[str, Tensor]
REWARD, EXPERT_COUNTS, EXPERT_PROBABILITIES = BY_SAMPLE = "reward", "counts", "probabilities"

# The column in which a packed batch lists the numbers of its samples.
SAMPLE_COLUMN = "sample"


class Samples:
    """The samples of several calls, numbered in the order of the calls.

    Args:
        calls: The calls, in the same order on every rank.
        keeps_all_tokens: Whether every token is computed. Otherwise a sample ends with its last
            label, and a sample without labels is left out.

    Attributes:
        call_numbers: The number of each sample's call.
        computed: The numbers of the samples that the model must run on.
        images: The images of all calls, by their numbers.
    """

    def __init__(self, calls: Sequence[ModelCall], keeps_all_tokens: bool) -> None:
        self.calls = calls
        self.images = {number: image for call in calls for number, image in call.images.items()}
        counts = [len(call.lengths) for call in calls]
        self.call_numbers = np.repeat(np.arange(len(calls)), counts)
        self._first_samples = np.cumsum([0, *counts])
        self._tokens = np.concatenate([call.tokens for call in calls])
        self._labels = np.concatenate([call.labels for call in calls])
        lengths = np.concatenate([call.lengths for call in calls])
        bounds: Indices = np.r_[0, lengths.cumsum()]
        label_indices = np.flatnonzero(self._labels != IGNORE_INDEX)
        self._first_labels: Indices = label_indices.searchsorted(bounds)

        self._starts, self._stops = bounds[:-1], bounds[1:]
        self.computed: Indices = np.arange(len(lengths))
        if not keeps_all_tokens and label_indices.size:
            self.computed = np.flatnonzero(np.diff(self._first_labels))
            self._stops = label_indices[self._first_labels[1:] - 1] + 1
            for start in np.flatnonzero(self._tokens < 0).tolist():  # Images are never cut.
                own = bounds.searchsorted(start, "right") - 1
                stop = start + len(self.images[-1 - self._tokens[start]].tokens) + 1
                self._stops[own] = min(max(self._stops[own], stop), bounds[own + 1])
        elif not keeps_all_tokens:  # One sample still runs, so that the gradients are zeros.
            self.computed = self.computed[:1]

    @property
    def lengths(self) -> Indices:
        """The length of each computed sample."""
        return np.asarray(self._stops - self._starts)[self.computed]

    def equals(self, other: "Samples") -> bool:
        """Report whether two objects have the same samples, whichever tokens they compute."""
        ours, theirs = ((each._starts, each._tokens, each._labels) for each in (self, other))
        return all(map(np.array_equal, ours, theirs))

    def rows(self) -> list[dict[str, Any]]:
        """Return the computed samples as rows for ``pack_step``, with stand-ins for any images."""
        images = stand_ins(self.images)

        def inputs(number: int, tokens: Indices) -> dict[str, Any]:
            types = self.calls[self.call_numbers[number]].token_types
            return row_inputs(tokens, images, types) if images or types else {"input_ids": tokens}

        spans = ((n, slice(self._starts[n], self._stops[n])) for n in self.computed.tolist())
        return [
            {**inputs(n, self._tokens[span]), "labels": self._labels[span], SAMPLE_COLUMN: n}
            for n, span in spans
        ]

    def row_around(self, image: Image) -> dict[str, Any]:
        """Return a row for ``pack_step`` that has one of the images, between two other tokens."""
        types = next(call.token_types for call in self.calls if call.images)
        before, after = (own if len(own) else self.text()[:1] for own in image.neighbours)
        inputs = row_inputs(np.r_[before, -1, image.tokens[1:], after], {0: image}, types)
        return {**inputs, "labels": inputs["input_ids"], SAMPLE_COLUMN: 0}

    def text(self) -> Indices:
        """Return the computed tokens, end to end, without the placeholders of images."""
        spans = zip(self._starts[self.computed], self.lengths, strict=True)
        tokens = self._tokens[join_ranges(spans)]
        placeholders = [image.tokens[0] for image in self.images.values()]
        return np.asarray(tokens[(tokens >= 0) & ~np.isin(tokens, placeholders)])

    def by_label(self) -> Scores:
        """Return the calls' further inputs for each label. Shorter lists are padded with -1."""

        def joined(parts: list[Tensor]) -> Tensor:
            width = max(part.shape[1] for part in parts)
            return torch.cat(
                [nn.functional.pad(p, (0, width - p.shape[1]), value=-1) for p in parts]
            )

        return {
            name: joined([c.by_label[name] for c in self.calls]) for name in self.calls[0].by_label
        }

    def pairs(self) -> Indices:
        """Return a number for each sample that is equal for the two samples of a preference pair.

        A call has all chosen completions first, and then the rejected ones in the same order.
        """
        firsts, sizes = self._first_samples[:-1], np.diff(self._first_samples)
        firsts, sizes = firsts[self.call_numbers], sizes[self.call_numbers]
        return np.asarray(firsts + (np.arange(len(firsts)) - firsts) % (sizes // 2))

    def size(self, name: str) -> int:
        """Return the number of entries that the scores of all samples have under a name."""
        return int((self._first_samples if name in BY_SAMPLE else self._first_labels)[-1])

    def span(self, name: str, call: int) -> slice:
        """Return the entries of one call's samples."""
        bounds = self._first_samples[call : call + 2]
        return slice(*(bounds if name in BY_SAMPLE else self._first_labels[bounds]).tolist())

    def of_call(self, scores: Scores, call: int) -> Scores:
        """Return one call's part of the scores of all samples."""
        return {name: values[self.span(name, call)] for name, values in scores.items()}

    def entries(self, name: str, numbers: Indices) -> Tensor:
        """Return the indices of the entries of some samples."""
        if name in BY_SAMPLE:
            return torch.from_numpy(numbers)
        firsts = self._first_labels[numbers]
        counts = self._first_labels[numbers + 1] - firsts
        return torch.from_numpy(join_ranges(zip(firsts, counts, strict=True)))

    def pick(self, scores: Scores, numbers: Indices) -> Scores:
        """Return some samples' part of the scores of all samples."""
        return {name: values[self.entries(name, numbers)] for name, values in scores.items()}

    def store(self, scores: Scores, numbers: Indices, of_numbers: Scores) -> None:
        """Write some samples' scores among those of all samples, which start out as zeros."""
        for name, values in of_numbers.items():
            if name not in scores:
                scores[name] = values.new_zeros(self.size(name), *values.shape[1:])
            scores[name][self.entries(name, numbers)] = values.detach()


def sample_numbers(batch: dict[str, Any]) -> Indices:
    """Return the numbers of a packed batch's samples. A filler batch has none."""
    numbers: Indices = batch[SAMPLE_COLUMN].cpu().numpy().astype(np.int64)
    return numbers[:0] if batch["is_filler"] else numbers
