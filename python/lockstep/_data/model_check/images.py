"""Checks that a model which can be packed also gives the right outputs with images."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from lockstep._data.batches.segmenting import Segmenting, sharing_placement
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.rows.format import Format
from lockstep._data.rows.images import images_of, with_tokens
from lockstep._data.rows.row import Row, Rows
from lockstep._model.check.batches import CheckInputs, Comparison
from lockstep._model.check.compare import Fault, OutputPair, random_tokens, wrong_outputs
from lockstep._model.check.runner import BatchRunner, Collate, SampleLocation
from lockstep._model.images.examples import made_up_samples, smallest_images


@dataclass(frozen=True)
class ImageCheck:
    """The check for ``find_fault``. A sample that runs alone gets the model's own positions.

    Attributes:
        rows: A few real rows with images.
        shares: Whether the samples share their prefixes.
    """

    collate: Collate
    format: Format
    rows: list[Row]
    shares: bool

    def __call__(self, runner: BatchRunner, inputs: CheckInputs) -> Iterator[Comparison]:
        yield partial(self._check_outputs, runner)

    def _check_outputs(self, runner: BatchRunner) -> Fault | None:
        images = (image for row in self.rows for image in images_of(row, self.format).values())
        tokens = partial(random_tokens, runner.conditions)
        samples, table = made_up_samples(smallest_images(images), tokens)
        rows = [with_tokens(self.rows[0], sample, table, self.format) for sample in samples]
        whole, located = runner.collate(rows, packed=True)
        singles = [runner.alone(r, whole, own, True) for r, own in zip(rows, located, strict=True)]
        # Without a mask, a model may take an image's positions for restarts.
        for single in singles:
            single["attention_mask"] = torch.ones_like(single["input_ids"])
        batch, locations = whole, located
        if self.shares:
            tree = Prefixes.of(samples)
            lengths = np.array([len(samples[number]) for number in tree.order])
            placement = sharing_placement(tree.order, tree.shared, lengths)
            batch = Segmenting(self.collate)(Rows(map(dict, rows), self.format, placement))
            indices = placement.segments.row_indices
            locations = [SampleLocation(0, own.start, own.stop, indices) for own in located]

        def run() -> list[OutputPair]:
            wholes = (SampleLocation(0, 0, len(sample)) for sample in samples)
            alone = [runner.outputs(s, [own])[0] for s, own in zip(singles, wholes, strict=True)]
            return list(zip(runner.outputs(batch, locations), alone, strict=True))

        if any(wrong_outputs(runner.conditions, run)):
            how = "shares them" if self.shares else "is packed"
            return Fault(f"gives a sample with images other outputs when it {how}")
        return None
