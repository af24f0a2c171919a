"""Decides which rows are read next, and by which rank. Every rank makes the same decisions."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lockstep._data.streams.buffer import ShardBuffer
from lockstep._data.streams.fixed_readers import FixedReaders
from lockstep._data.streams.messages import MAX_READ_BYTES, ReadResult, Request, Reread
from lockstep._data.streams.mixture_progress import ComponentProgress, MixtureProgress
from lockstep._data.streams.shards import BlockStart, ShardId, Stream
from lockstep._errors import InputError

Read = Callable[[Mapping[ShardId, Request]], dict[ShardId, ReadResult]]

_ROUNDING = 1e-6  # draws are floats, so a sum of them may fall just short of a whole number


class _Addition(NamedTuple):
    """What one read has added to a buffer.

    Attributes:
        samples_before: How many samples the buffer had before the read.
        draws_before: How many draws had been taken from the shard before the read.
        draws: How many draws the read took.
    """

    component: int
    buffer: ShardBuffer
    samples_before: int
    draws_before: float
    draws: float


class Mixer:
    """Draws from the components by their weights, and evenly from each component's open shards.

    Args:
        stream: The stream.
        epoch: The epoch, which decides the order of the shards.
        progress: Where to start. The mixer keeps this object up to date.
        fixed_readers: The ranks that see each partition, and the shards that one of them must read.
        readers_per_rank: The number of workers on each rank, or 1 without workers.
        read: Has the reading rank of each shard answer a request, and returns all the answers.

    Attributes:
        buffers: The buffer of each shard that is open or still has samples.
    """

    def __init__(
        self,
        stream: Stream,
        epoch: int,
        progress: MixtureProgress,
        fixed_readers: FixedReaders,
        readers_per_rank: int,
        read: Read,
    ) -> None:
        self.stream, self.epoch, self.progress = stream, epoch, progress
        self.buffers: dict[ShardId, ShardBuffer] = {}
        self._fixed, self._readers_per_rank, self._read = fixed_readers, readers_per_rank, read
        # For each component, the buffers of its open shards.
        self._open: list[dict[ShardId, ShardBuffer]] = [{} for _ in stream.components]
        # The number of open shards by component and rank. The component None counts all of them.
        self._open_counts: Counter[tuple[int | None, int]] = Counter()
        progress.ended |= stream.repeats == 0

    def reads_in_order(self, component: int) -> bool:
        """Report whether a component's shards are read one after another."""
        return not (self.progress.shuffle or self.stream.components[component].shuffled_shards)

    def reading_rank(self, key: ShardId) -> int:
        """Return the rank that reads a shard. A shard without a buffer is only being replayed."""
        buffer = self.buffers.get(key)
        return buffer.rank if buffer else self._fixed.rank(key.component, key.partition)

    def draw(self, count: float) -> float:
        """Add about so many draws to the buffers.

        Returns:
            The count, or a smaller number if the rows were so large that reading stopped early.
        """
        weights = [component.weight for component in self.stream.components]
        components = self.progress.components
        in_use = [(w, progress) for w, progress in zip(weights, components, strict=True) if w]
        surpluses = [progress.surplus for progress in components]
        additions: list[_Addition] = []
        exhausted_at: list[float] = []  # the mixture's draws when each component became exhausted
        bytes_left = MAX_READ_BYTES * sum(map(len, self._fixed.partition_ranks))
        while requests := self._next_requests(count, exhausted_at):
            for key, result in self._read(requests).items():
                additions.append(self._add(key, result))
                bytes_left -= int(result.infos["bytes"].sum())
            if bytes_left <= 0 and not exhausted_at:
                reached = min(each.surplus / weight for weight, each in in_use if not each.stopped)
                count = min(count, max(reached, 0))
                break

        strategy = self.stream.stopping_strategy
        ends_with_first = strategy == "first_exhausted"
        if not (any if ends_with_first else all)(progress.exhausted for _, progress in in_use):
            for weight, progress in zip(weights, components, strict=True):
                progress.surplus -= weight * count
            return count
        if strategy != "all_exhausted_without_replacement" and len(components) > 1:
            # The mixture ended within these reads, so the draws after its end are taken back.
            end = (min if ends_with_first else max)(exhausted_at, default=0)
            _keep_draws(additions, [w * end - n for w, n in zip(weights, surpluses, strict=True)])
        self._end_cycle()
        return count

    def _next_requests(self, count: float, exhausted_at: list[float]) -> dict[ShardId, float]:
        """Request the draws that each component still lacks of its share of ``count``.

        For each component that turns out to be exhausted, an entry is added to ``exhausted_at``.
        """
        requests: dict[ShardId, float] = {}
        for component, progress in enumerate(self.progress.components):
            weight, was_exhausted = self.stream.components[component].weight, progress.exhausted
            if weight and (lacking := weight * count - progress.surplus) > 0:
                requests |= self._spread_over_shards(component, math.ceil(lacking))
            if progress.exhausted and not was_exhausted:
                exhausted_at.append(progress.surplus / weight)
        return requests

    def _spread_over_shards(self, component: int, draws: int) -> dict[ShardId, float]:
        """Return how far to read each open shard. Any remainder goes to the least read shards."""
        progress, keys = self.progress.components[component], []
        while not (progress.stopped or (keys := self._open_shards(component))):
            self._end_repetition(component)
        keys.sort(key=lambda key: self.buffers[key].draws)
        shares = ((key, (draws + len(keys) - 1 - n) // len(keys)) for n, key in enumerate(keys))
        return {key: self.buffers[key].draws + share for key, share in shares if share}

    def _add(self, key: ShardId, result: ReadResult) -> _Addition:
        buffer, progress = self.buffers[key], self.progress.components[key.component]
        draws = result.draws - buffer.draws
        addition = _Addition(key.component, buffer, len(buffer.infos), buffer.draws, draws)
        buffer.extend(result)
        if buffer.ended:
            self._mark_ended(key)
        progress.surplus += draws
        if draws:
            progress.no_draws_yet = self.progress.no_draws_yet = False
        return addition

    def _open_shards(self, component: int) -> list[ShardId]:
        """Open shards until a component has as many as it should, and return all open ones."""
        progress, new = self.progress.components[component], []
        open_now = Counter(key.partition for key in self._open[component])
        is_empty = self.stream.components[component].repeats == 0
        for partition, count in enumerate(
            [] if is_empty else self.progress.shard_counts[component]
        ):
            first = progress.opened[partition]
            lacking = self._shards_to_keep_open(component, partition) - open_now[partition]
            progress.opened[partition] += max(min(lacking, count - first), 0)
            order = self._shard_order(component, progress.repetition, count)
            for number in order[first : progress.opened[partition]]:
                new.append(key := ShardId(component, progress.repetition, partition, number))
                self.buffers[key] = ShardBuffer()
        self._assign_ranks(new)
        return list(self._open[component])

    def _shards_to_keep_open(self, component: int, partition: int) -> int:
        if self.stream.is_pytorch:  # any worker may be endless, so none can wait for another
            return self.progress.shard_counts[component][partition]
        if self.reads_in_order(component) or self.progress.stateful:
            return 1
        readers = len(self._fixed.partition_ranks[partition]) * self._readers_per_rank
        wanted = self.stream.components[component].shuffled_shards or 1
        return math.ceil(wanted / readers) * readers

    def _shard_order(self, component: int, repetition: int, count: int) -> Sequence[int]:
        """Return the order of the shards. The first repetition of epoch 0 keeps the stream's."""
        if self.reads_in_order(component) or not (self.epoch or repetition):
            return range(count)
        return _permutation(count, (self.epoch, repetition))

    def _assign_ranks(self, keys: list[ShardId]) -> None:
        """Give each shard to the rank with the fewest open shards of the same component.

        A tie goes to the rank with the fewest open shards in all.
        """
        counts = self._open_counts
        for key in sorted(keys, key=self._fixed.includes, reverse=True):
            ranks = self._fixed.partition_ranks[key.partition]
            if self._fixed.includes(key):
                ranks = [self._fixed.rank(key.component, key.partition)]
            rank = min(ranks, key=lambda rank: (counts[key.component, rank], counts[None, rank]))
            self.buffers[key].rank = rank
            counts.update([(key.component, rank), (None, rank)])
        for key in keys:
            self._open[key.component][key] = self.buffers[key]

    def _mark_ended(self, key: ShardId) -> None:
        buffer = self._open[key.component].pop(key)
        buffer.ended = True
        self._open_counts.subtract([(key.component, buffer.rank), (None, buffer.rank)])

    def _close(self, keys: list[ShardId]) -> None:
        """Have the readers close some shards that have not been read to their ends."""
        self._read(dict.fromkeys(keys))
        for key in keys:
            self._mark_ended(key)

    def _end_repetition(self, component: int) -> None:
        progress = self.progress.components[component]
        repeats = self.stream.components[component].repeats
        progress.finished_repetitions += 1
        is_empty = progress.no_draws_yet
        if is_empty or (repeats is not None and progress.finished_repetitions >= repeats):
            progress.exhausted = True
            progress.stopped = is_empty or self.stream.stopping_strategy != "all_exhausted"
        progress.repetition += 1
        progress.opened, progress.no_draws_yet = [0] * len(progress.opened), True

    def _end_cycle(self) -> None:
        progress = self.progress
        self._close([key for keys in self._open for key in keys])
        progress.cycle += 1
        progress.ended = progress.no_draws_yet or progress.cycle == self.stream.repeats
        progress.no_draws_yet = True
        progress.components = [
            ComponentProgress([0] * len(each.opened), each.repetition + 1)
            for each in progress.components
        ]

    def restore(self, saved: Mapping[ShardId, tuple[ShardBuffer, Reread]]) -> None:
        """Read the buffers of a saved window again."""
        self.buffers = {key: buffer for key, (buffer, _) in saved.items()}
        ended = [key for key, buffer in self.buffers.items() if buffer.ended]
        self._assign_ranks([key for key, buffer in self.buffers.items() if not buffer.ended])
        self._assign_ranks(ended)
        requests = {key: reread for key, (_, reread) in saved.items()}
        results = self._replay_epoch(requests) if self.progress.stateful else self._read(requests)
        for key, result in results.items():
            self.buffers[key].refill(result)
        self._close(ended)

    def _replay_epoch(self, saved: Mapping[ShardId, Reread]) -> dict[ShardId, ReadResult]:
        """Rebuild the functions' state by giving them the epoch's rows again, in the same order."""
        progress = self.progress
        if progress.cycle > progress.ended:
            raise InputError(
                "the stream's functions have state, which cannot be rebuilt once a mixture has "
                "been repeated",
                "if their state is only a cache, pass stateful=False; otherwise start without the "
                "loader's state",
                ["stateful"],
            )
        results: dict[ShardId, ReadResult] = {}
        for component, counts in enumerate(progress.shard_counts):
            for partition in range(len(counts)):
                keys = list(self._opened_so_far(component, partition))
                while progress.ended and keys and keys[-1] not in saved:
                    keys.pop()
                for key in keys:
                    if key in saved:
                        results |= self._read({key: saved[key]._replace(block_start=BlockStart())})
                    is_open = key in saved and not self.buffers[key].ended
                    # The end of a mixture may have cut the last shard short.
                    if not (is_open or (progress.ended and key == keys[-1])):
                        self._read({key: "replay"})
        return results

    def _opened_so_far(self, component: int, partition: int) -> Iterator[ShardId]:
        """Yield the shards that this epoch has opened, in order."""
        progress = self.progress.components[component]
        count = self.progress.shard_counts[component][partition]
        for repetition in range(progress.repetition + 1):
            opened = count if repetition < progress.repetition else progress.opened[partition]
            for number in self._shard_order(component, repetition, count)[:opened]:
                yield ShardId(component, repetition, partition, number)


def _keep_draws(additions: list[_Addition], counts: list[float]) -> None:
    """Keep only the first ``counts[component]`` draws that were added for each component."""
    for component, buffer, samples_before, draws_before, draws in additions:
        if (count := counts[component] + _ROUNDING) < draws:
            added = buffer.infos["draws"][samples_before:]
            buffer.truncate(samples_before + int((added <= draws_before + count).sum()))
        counts[component] -= draws


@lru_cache(maxsize=64)
def _permutation(count: int, seed: tuple[int, ...]) -> list[int]:
    generator = np.random.RandomState(seed)  # NumPy promises never to change its numbers
    order: list[int] = generator.permutation(count).tolist()
    return order
