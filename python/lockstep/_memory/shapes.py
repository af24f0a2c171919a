"""Reduces a batch to the few numbers on which its memory depends."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lockstep._model.attention.call import MOST_KEYS_PER_TOKEN
from lockstep._model.segments import segments_in


class Shape(NamedTuple):
    """What the memory of a batch depends on. The Go type ``memory.Batch`` explains the fields."""

    tokens: int
    samples: int
    pairs: int
    keys: int = 0
    positions: int = 0
    padded_pairs: int = 0

    @classmethod
    def of_lengths(cls, lengths: Sequence[int]) -> "Shape":
        """Return the shape of unrelated samples in a packed row."""
        return cls(sum(lengths), len(lengths), sum(length * length for length in lengths))

    @classmethod
    def of_batch(cls, batch: Mapping[str, Any], copies_keys: bool, computed: int | None) -> "Shape":
        """Return the shape of a batch of ``pack_step``, without waiting for its device.

        Args:
            copies_keys: Whether attention may hold copies of the keys of segments' ancestors.
            computed: The tokens that the layers compute, if ``pack_model`` packs a padded batch.
        """
        rows, width = batch["input_ids"].shape
        if segments := segments_in(batch):
            queries, earlier = np.array(segments.queries_and_ancestors).reshape(-1, 2).T
            keys = int(earlier.sum() + width)
            # The keys are also copied once when those of other ranks are appended.
            appended = keys if segments.exchanges else 0
            copied = min(keys, MOST_KEYS_PER_TOKEN * max(appended, width))
            keys = appended + (copied if copies_keys and earlier.any() else 0)
            return cls(width, len(queries), int(queries @ (queries + earlier)), keys)
        if computed is not None and computed < rows * width:
            return cls(computed, rows, computed * width, rows * width)
        if "cu_seq_lens_q" in batch:
            return cls(width, len(batch["cu_seq_lens_q"]) - 1, width * int(batch["max_length_q"]))
        return cls(rows * width, rows, rows * width * width)

    @classmethod
    def of_padded(cls, batch: Mapping[str, Any]) -> "Shape | None":
        """Return the shape of a collator's batch, or None if no tokens can be found in it.

        The batch may hold several sets of samples, such as ``chosen_ids`` with ``chosen_mask``.
        """
        lengths: list[int] = []
        widths: list[int] = []
        for name, ids in batch.items():
            is_tokens = name.endswith("_ids") and not name.endswith(("position_ids", "type_ids"))
            if not (is_tokens and isinstance(ids, Tensor) and ids.ndim > 1 and ids.numel()):
                continue
            stem = name.removesuffix("ids").removesuffix("input_")
            mask = batch.get(f"{stem}attention_mask", batch.get(f"{stem}mask"))
            own = [ids.shape[-1]] * ids.shape[:-1].numel()
            widths += own
            if isinstance(mask, Tensor) and mask.shape == ids.shape:
                own = mask.ne(0).sum(-1).flatten().tolist()
            lengths += own
        if not any(lengths):
            return None
        padded = cls.of_lengths(widths)
        return cls.of_lengths(lengths)._replace(positions=padded.tokens, padded_pairs=padded.pairs)

    @classmethod
    def largest(cls, shapes: Sequence["Shape"]) -> "Shape":
        """Return the smallest shape that is at least as large as each of some shapes."""
        return cls(*map(max, zip(*shapes, strict=True)))

    def fields(self) -> dict[str, int]:
        """Return the numbers under the names of the planner's fields."""
        names = (name.title().replace("_", "") for name in self._fields)
        return dict(zip(names, self, strict=True))


def has_attachments(batch: Mapping[str, Any]) -> bool:
    """Report whether a batch holds images or sound, whose memory its shape does not show."""
    return any(
        value.is_floating_point() and (value.ndim > 2 or name.startswith("pixel_values"))
        for name, value in batch.items()
        if isinstance(value, Tensor)
    )
