"""Decides which rows are read next, and by which rank. It runs alike on all ranks."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lockstep._data.rows.row import Row
from lockstep._data.streams.pins import Pins
from lockstep._data.streams.reader import MOST_BYTES, Request, Reread, Rows, ShardId, checksum_of
from lockstep._data.streams.samples import NOTE, Notes
from lockstep._data.streams.shards import Mark, Stream
from lockstep._errors import InputError

Read = Callable[[Mapping[ShardId, Request]], dict[ShardId, Rows]]

_ROUNDING = 1e-6


@dataclass
class Run:
    """The rows that have been read from a shard, and are not in an earlier window.

    Attributes:
        draws: The shard's, so far.
        marks: From the last one at or before the group that precedes the run.
        behind: The notes on that group. A resumed run reads it again to check its place.
        payloads: The samples, if this rank read them.
    """

    host: int = 0
    start: int = 0
    draws: float = 0
    ended: bool = False
    marks: list[Mark] = field(default_factory=lambda: [Mark()])
    behind: Notes = field(default_factory=lambda: np.zeros(0, NOTE))
    notes: Notes = field(default_factory=lambda: np.zeros(0, NOTE))
    payloads: list[Row] = field(default_factory=list)

    @property
    def stop(self) -> int:
        return int(self.notes["row"][-1]) + 1 if len(self.notes) else self.start

    def extend(self, rows: Rows) -> None:
        self.notes = np.concatenate([self.notes, rows.notes])
        self.payloads += rows.payloads
        self.marks += rows.marks
        self.draws, self.ended = rows.draws, rows.ended

    def consume(self, samples: int, group_size: int) -> None:
        """Forget the first samples."""
        if samples:
            gone, self.notes = self.notes[:samples], self.notes[samples:].copy()
            self.start = int(gone["row"][-1]) + 1
            self.behind = gone[gone["row"] >= self.start - group_size]
            del self.payloads[:samples]
        earlier = sum(mark.rows <= self.start - group_size for mark in self.marks)
        del self.marks[: max(earlier - 1, 0)]

    def to_reread(self) -> Reread:
        notes = np.concatenate([self.behind, self.notes])
        start = int(notes["row"][0]) if len(notes) else self.start
        return Reread(self.marks[0], start, self.stop, checksum_of(notes))


@dataclass
class Tally:
    """How far a source has been read.

    Attributes:
        opened: For each part, the shards that this lap has opened.
        laps: Those that have ended in this cycle of the mixture.
        lead: Its draws beyond its share.
        idle: Whether this lap has had no draw.
        spent: Whether it gives nothing more in this cycle.
    """

    opened: list[int]
    lap: int = 0
    laps: int = 0
    lead: float = 0
    idle: bool = True
    exhausted: bool = False
    spent: bool = False


@dataclass
class Account:
    """All that the mixer knows, apart from the runs.

    Attributes:
        counts: For each source and part, its shards. They stay for the whole epoch.
        shuffle: The loader's argument, as it was when the epoch began.
        cycle: How often the whole mixture has ended.
        idle: Whether this cycle has had no draw.
        stateful: Whether the user's functions are known to have state.
    """

    counts: list[list[int]]
    shuffle: bool
    tallies: list[Tally]
    cycle: int = 0
    idle: bool = True
    ended: bool = False
    stateful: bool = False

    @classmethod
    def fresh(cls, counts: list[list[int]], shuffle: bool) -> "Account":
        return cls(counts, shuffle, [Tally([0] * len(parts)) for parts in counts])


class Mixer:
    """Draws from the sources in proportion, and within each evenly from the shards that are open.

    Args:
        pins: The ranks that can read each part, and the shards that a certain one must read.
        workers: The readers on each rank.
        read: Has the runs' hosts answer requests, and returns all their answers.
    """

    def __init__(
        self,
        stream: Stream,
        epoch: int,
        account: Account,
        pins: Pins,
        workers: int,
        read: Read,
    ) -> None:
        self.stream, self.epoch, self.account = stream, epoch, account
        self.runs: dict[ShardId, Run] = {}
        self._pins, self._hosts, self._workers, self._read = pins, pins.hosts, workers, read
        # The runs that have not ended, and how many of them each rank has by source and in all.
        self._running: list[dict[ShardId, Run]] = [{} for _ in stream.sources]
        self._loads: Counter[tuple[int | None, int]] = Counter()
        account.ended |= stream.repeats == 0

    def in_order(self, source: int) -> bool:
        """Report whether a source's shards are to be read one after another."""
        return not (self.account.shuffle or self.stream.sources[source].shuffled_shards)

    def restore(self, saved: Mapping[ShardId, tuple[Run, Reread]]) -> None:
        """Read the runs of a saved window again."""
        self.runs = {key: run for key, (run, _) in saved.items()}
        self._start([key for key, run in self.runs.items() if not run.ended])
        self._start(ended := [key for key, run in self.runs.items() if run.ended])
        requests = {key: reread for key, (_, reread) in saved.items()}
        found = self._replay(requests) if self.account.stateful else self._read(requests)
        for key, rows in found.items():
            run = self.runs[key]
            behind = int((rows.notes["row"] < run.start).sum())
            run.behind, run.notes = rows.notes[:behind], rows.notes[behind:]
            run.payloads, run.marks = rows.payloads[behind:], rows.marks
        self._read(dict.fromkeys(ended))
        for key in ended:
            self._stop(key)

    def host(self, key: ShardId) -> int:
        """Return the rank that reads a shard. One that has no run is only being replayed."""
        run = self.runs.get(key)
        return run.host if run else self._pins.rank(key.source, key.part)

    def _replay(self, saved: Mapping[ShardId, Reread]) -> dict[ShardId, Rows]:
        """Rebuild the functions' state by giving them the epoch's rows again, in the same order."""
        account = self.account
        if account.cycle > account.ended:
            raise InputError(
                "the stream's functions have state, which cannot be rebuilt once a mixture has "
                "been repeated",
                "if their state is only a cache, pass stateful=False; otherwise start without the "
                "loader's state",
                ["stateful"],
            )
        found: dict[ShardId, Rows] = {}
        for source, counts in enumerate(account.counts):
            for part in range(len(counts)):
                keys = list(self._opened(source, part))
                while account.ended and keys and keys[-1] not in saved:
                    keys.pop()
                for key in keys:
                    if key in saved:
                        found |= self._read({key: saved[key]._replace(mark=Mark())})
                    is_open = key in saved and not self.runs[key].ended
                    # The end of a mixture may have cut its last shards short.
                    if not (is_open or (account.ended and key == keys[-1])):
                        self._read({key: "replay"})
        return found

    def _opened(self, source: int, part: int) -> Iterator[ShardId]:
        """Yield the shards that this epoch has opened, in order."""
        tally, count = self.account.tallies[source], self.account.counts[source][part]
        for lap in range(tally.lap + 1):
            numbers = self._order(source, lap, count)
            for number in numbers if lap < tally.lap else numbers[: tally.opened[part]]:
                yield ShardId(source, lap, part, number)

    def draw(self, count: float) -> float:
        """Add about so many draws to the runs. Return the count, which is less for huge rows."""
        sources, tallies = self.stream.sources, self.account.tallies
        drawn = [(s.weight, tally) for s, tally in zip(sources, tallies, strict=True) if s.weight]
        leads = [tally.lead for tally in tallies]
        reads: list[_Read] = []
        ends: list[float] = []  # how far the mixture had come when a source was first exhausted
        room = MOST_BYTES * sum(map(len, self._hosts))
        while requests := self._requests(count, ends):
            for key, rows in self._read(requests).items():
                reads.append(self._add(key, rows))
                room -= int(rows.notes["bytes"].sum())
            if room <= 0 and not ends:
                reached = min(tally.lead / weight for weight, tally in drawn if not tally.spent)
                count = min(count, max(reached, 0))
                break

        ending = self.stream.ending
        if not (any if ending == "first_exhausted" else all)(t.exhausted for _, t in drawn):
            for source, tally in zip(sources, tallies, strict=True):
                tally.lead -= source.weight * count
            return count
        if ending != "all_exhausted_without_replacement" and len(sources) > 1:
            end = (min if ending == "first_exhausted" else max)(ends, default=0)
            _keep_draws(reads, [s.weight * end - n for s, n in zip(sources, leads, strict=True)])
        self._end_cycle()
        return count

    def _requests(self, count: float, ends: list[float]) -> dict[ShardId, float]:
        """Ask for what each source lacks of its share. Add to ``ends`` if one is exhausted."""
        requests: dict[ShardId, float] = {}
        for number, tally in enumerate(self.account.tallies):
            weight, was_exhausted = self.stream.sources[number].weight, tally.exhausted
            if weight and (lacking := weight * count - tally.lead) > 0:
                requests |= self._share_out(number, math.ceil(lacking))
            if tally.exhausted and not was_exhausted:
                ends.append(tally.lead / weight)
        return requests

    def _add(self, key: ShardId, rows: Rows) -> "_Read":
        run, tally = self.runs[key], self.account.tallies[key.source]
        read = _Read(key.source, run, len(run.notes), run.draws, rows.draws - run.draws)
        run.extend(rows)
        if run.ended:
            self._stop(key)
        tally.lead += read.draws
        if read.draws:
            tally.idle = self.account.idle = False
        return read

    def _share_out(self, source: int, draws: int) -> dict[ShardId, float]:
        """Return how far to read each of a source's open shards, the least read the furthest."""
        tally, keys = self.account.tallies[source], []
        while not (tally.spent or (keys := self._open(source))):
            self._end_lap(source)
        keys.sort(key=lambda key: self.runs[key].draws)
        quotas = ((key, (draws + len(keys) - 1 - n) // len(keys)) for n, key in enumerate(keys))
        return {key: self.runs[key].draws + quota for key, quota in quotas if quota}

    def _open(self, source: int) -> list[ShardId]:
        """Open shards until every reader has one, and return those that are open."""
        tally, keys = self.account.tallies[source], []
        widths = Counter(key.part for key in self._running[source])
        counts = self.account.counts[source] if self.stream.sources[source].repeats != 0 else []
        for part, count in enumerate(counts):
            first = tally.opened[part]
            tally.opened[part] += max(
                min(self._width(source, part) - widths[part], count - first), 0
            )
            for number in self._order(source, tally.lap, count)[first : tally.opened[part]]:
                keys.append(key := ShardId(source, tally.lap, part, number))
                self.runs[key] = Run()
        self._start(keys)
        return list(self._running[source])

    def _order(self, source: int, lap: int, count: int) -> Sequence[int]:
        """Return the order of a lap's shards. The first lap of all keeps the stream's own."""
        if self.in_order(source) or not (self.epoch or lap):
            return range(count)
        return _permutation(count, (self.epoch, lap))

    def _width(self, source: int, part: int) -> int:
        if self.stream.pytorch is not None:  # whose workers may all be endless
            return self.account.counts[source][part]
        if self.in_order(source) or self.account.stateful:
            return 1
        readers = len(self._hosts[part]) * self._workers
        return math.ceil((self.stream.sources[source].shuffled_shards or 1) / readers) * readers

    def _start(self, keys: list[ShardId]) -> None:
        """Give each run to the rank that has the fewest of its source, and then of all sources."""
        loads = self._loads
        for key in sorted(keys, key=self._pins.holds, reverse=True):
            pinned = [self._pins.rank(key.source, key.part)] if self._pins.holds(key) else []
            hosts = pinned or self._hosts[key.part]
            host = self.runs[key].host = min(
                hosts, key=lambda host: (loads[key.source, host], loads[None, host])
            )
            loads.update([(key.source, host), (None, host)])
        for key in keys:
            self._running[key.source][key] = self.runs[key]

    def _stop(self, key: ShardId) -> None:
        run = self._running[key.source].pop(key)
        run.ended = True
        self._loads.subtract([(key.source, run.host), (None, run.host)])

    def _end_lap(self, source: int) -> None:
        tally, repeats = self.account.tallies[source], self.stream.sources[source].repeats
        tally.laps += 1
        if tally.idle or (repeats is not None and tally.laps >= repeats):
            tally.exhausted = True
            tally.spent = tally.idle or self.stream.ending != "all_exhausted"
        tally.lap, tally.opened, tally.idle = tally.lap + 1, [0] * len(tally.opened), True

    def _end_cycle(self) -> None:
        account = self.account
        running = [key for keys in self._running for key in keys]
        self._read(dict.fromkeys(running))
        for key in running:
            self._stop(key)
        account.cycle += 1
        account.ended = account.idle or account.cycle == self.stream.repeats
        account.idle = True
        account.tallies = [Tally([0] * len(t.opened), t.lap + 1) for t in account.tallies]


class _Read(NamedTuple):
    source: int
    run: Run
    samples_before: int
    draws_before: float
    draws: float


def _keep_draws(reads: list[_Read], counts: list[float]) -> None:
    """Take back what some reads added after each source's first so many draws."""
    for source, run, samples, before, draws in reads:
        if (count := counts[source] + _ROUNDING) < draws:
            kept = samples + int((run.notes["draws"][samples:] <= before + count).sum())
            run.notes = run.notes[:kept]
            del run.payloads[kept:]
        counts[source] -= draws


@lru_cache(maxsize=64)
def _permutation(count: int, salt: tuple[int, ...]) -> list[int]:
    generator = np.random.RandomState(salt)  # whose numbers no release of NumPy changes
    order: list[int] = generator.permutation(count).tolist()
    return order
