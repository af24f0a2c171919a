"""Puts the samples of all buffers in the order in which windows take them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep._data.arrays import Ints
from lockstep._data.plans.prefixes import Prefixes
from lockstep._data.plans.problem import Problem
from lockstep._data.plans.spans import Spans
from lockstep._data.settings import Settings
from lockstep._data.streams.mixer import Mixer
from lockstep._data.streams.samples import SAMPLE_INFO, SampleInfos


class SampleQueue:
    """The samples of all buffers, in the order in which windows take them.

    The buffers are merged so that each advances by the same fraction of its groups. Any number of
    first samples therefore has the mixture's proportions. The buffers of a component that is read
    in order are joined end to end before the merge.

    Attributes:
        keys: The shard of each buffer.
        infos: What is known of each sample.
        buffer_numbers: For each sample, the index of its buffer in ``keys``.
        indices: For each sample, its index within its buffer.
    """

    def __init__(self, mixer: Mixer, group_size: int | None) -> None:
        self._stream, self._has_groups = mixer.stream, group_size is not None
        self.keys = list(mixer.buffers)
        infos = [buffer.infos for buffer in mixer.buffers.values()]
        sequences: dict[Any, list[int]] = {}  # the buffers that are joined end to end
        for number, key in enumerate(self.keys):
            in_order = mixer.reads_in_order(key.component)
            name = (key.component, key.partition) if in_order else key
            sequences.setdefault(name, []).append(number)

        starts_group = [
            np.concatenate([_starts_group(infos[number], group_size or 1) for number in sequence])
            for sequence in sequences.values()
        ]
        fractions = [(np.cumsum(starts) - 1) / max(starts.sum(), 1) for starts in starts_group]
        order = np.argsort(np.concatenate([np.zeros(0), *fractions]), kind="stable")

        numbers = [number for sequence in sequences.values() for number in sequence]
        counts = np.array([len(infos[number]) for number in numbers], np.int64)
        joined = np.concatenate([np.zeros(0, SAMPLE_INFO), *(infos[number] for number in numbers)])
        self.infos: SampleInfos = joined[order]
        self.buffer_numbers: Ints = np.repeat(np.array(numbers, np.int64), counts)[order]
        self.indices: Ints = order - np.repeat(np.cumsum(counts) - counts, counts)[order]
        # The index at which each group starts, and last the number of samples.
        self._bounds = np.flatnonzero(np.append(np.concatenate([[], *starts_group])[order], True))

    def __len__(self) -> int:
        return len(self.infos)

    def problem(self, settings: Settings) -> Problem:
        """Return the planner's input for all the samples."""
        groups = np.repeat(np.arange(len(self._bounds) - 1, dtype=np.int32), np.diff(self._bounds))
        spans, shared = Spans(self.infos["length"].copy()), self.infos["shared"].copy()
        if not self._has_groups:
            common = shared if shared.any() else None
            return Problem(spans, None, settings, name_row=self._name, common=common)
        prefixes = None
        if settings.share_prefixes:
            order = self._bounds[groups] + self.infos["order"]
            prefixes = Prefixes(order.astype(np.int32), shared)
        return Problem(spans, groups, settings, prefixes, self._name)

    def count_rows(self, samples: int) -> int:
        """Return how many rows the first samples came from."""
        # The buffer goes in the high bits, so that equal row numbers of two shards stay apart.
        return len(np.unique(self.buffer_numbers[:samples] << 40 | self.infos["row"][:samples]))

    def _name(self, sample: int) -> str:
        shard = self._stream.shard(self.keys[self.buffer_numbers[sample]])
        return f"sample {self.infos['row'][sample]} of {shard.name}"


def _starts_group(infos: SampleInfos, group_size: int) -> NDArray[np.bool_]:
    """Report, for each sample of a buffer, whether it is the first sample of its group."""
    return np.asarray(np.diff(infos["row"] // group_size, prepend=-1) > 0)
