"""Makes the windows of one pass over a stream. All ranks do so together, in the background."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lockstep._data import state
from lockstep._data.arrays import Ints
from lockstep._data.plans.window import Epoch, PackedBatch, Piece
from lockstep._data.rows.dataset import PackedDataset
from lockstep._data.rows.read import Row
from lockstep._data.state import Position
from lockstep._data.streams.cursor import Cursor
from lockstep._data.streams.mixer import Mixer
from lockstep._data.streams.pins import Pins
from lockstep._data.streams.reader import Request, Rows, ShardId
from lockstep._data.streams.samples import Checks
from lockstep._data.streams.window import Lineup, Sizing, plan_window, window_job
from lockstep._data.streams.workers import Workers
from lockstep._data.too_long import served_lengths
from lockstep._distributed import Channel

_GROWTH = 8  # the most by which a read exceeds those that its size is estimated from


@dataclass(frozen=True)
class Window:
    """Some steps, with this rank's samples for them.

    Attributes:
        cursor: The text of the ``Cursor`` from which the window can be read again.
        batches: This rank's, from ``start`` on.
        telling: The longest sample, and one with each set of inputs. All ranks have them.
        last: Whether the epoch is known to end with it.
        steps_before: Those that the epoch had before the plan of ``start``.
        rows_read: The rows of the epoch, up to the end of the window.
    """

    cursor: str
    start: Position
    dataset: PackedDataset
    batches: list[PackedBatch]
    telling: list[Row]
    warnings: dict[str, str]
    last: bool
    steps_before: int
    rows_read: int


class Feed:
    """Reads, plans and delivers a window at a time.

    Args:
        cursor: Where to start. It is changed as the windows go by.
        saved: The state of the cursor's window, if that has been begun.
        warn: Reports that a whole window was left out, given its samples and what to say.
    """

    def __init__(
        self,
        workers: Workers,
        channel: Channel,
        pins: Pins,
        checks: Checks,
        sizing: Sizing,
        rank: int,
        epoch: int,
        cursor: Cursor,
        saved: Mapping[str, Any] | None,
        warn: Callable[[int, dict[str, str]], None],
    ) -> None:
        self._workers, self._channel, self._checks = workers, channel, checks
        self._sizing, self._rank, self._cursor, self._saved = sizing, rank, cursor, saved
        self._warn = warn
        readers = max(workers.options.num_workers, 1)
        self._mixer = Mixer(workers.stream, epoch, cursor.account, pins, readers, self._read)
        shards = max(map(sum, zip(*cursor.account.counts, strict=True)))
        ranks = min(max(map(len, pins.hosts)), channel.size)
        self._shares_work = shards > 1 and ranks * readers > 1
        channel.together(partial(workers.begin, checks, epoch, cursor.account.counts[0], pins))

    def __iter__(self) -> Iterator[Window]:
        cursor, mixer, group_size = self._cursor, self._mixer, self._checks.group_size
        served = self._saved is not None
        if self._saved:
            mixer.restore(cursor.runs)
        while True:
            if not self._saved:
                self._fill()
            self._watch_for_state()
            lineup = Lineup(mixer, group_size)
            if not len(lineup.notes):
                break
            start = self._channel.together(partial(self._plan, lineup))
            cursor.size = len(start.epoch.job.rows.lengths)
            if self._saved and not start.step:  # what is left of the window has a new plan
                cursor.steps_before += self._saved["step"]
            window = self._deliver(lineup, start) if _has_samples(start) else None
            if not (window or self._saved):
                self._warn_of_skipping(lineup.notes["length"][: cursor.size])

            cursor.rows_before += lineup.rows(cursor.size)
            taken = np.bincount(lineup.runs[: cursor.size], minlength=len(lineup.keys))
            for key, samples in zip(lineup.keys, taken.tolist(), strict=True):
                run = mixer.runs[key]
                run.consume(samples, group_size or 1)
                if run.ended and not len(run.notes):
                    del mixer.runs[key]
            cursor.window, self._saved = cursor.window + 1, None
            if window:
                cursor.steps_before += start.epoch.steps
                served = True
                yield window
        if cursor.rows_before and not served:
            raise ValueError(
                f"all {cursor.rows_before:,} rows of the stream are empty or too long, so none "
                "would be left\nhint: raise max_tokens or max_length, or choose another too_long"
            )

    def _watch_for_state(self) -> None:
        """Catch functions whose state did not show in the first rows, before any is trained on."""
        account = self._cursor.account
        if account.stateful or not self._workers.stream.code.functions:
            return
        if names := set().union(*self._channel.gather(self._workers.changed)):
            if self._shares_work:
                raise ValueError(
                    f"a function of the stream reads {min(names)}, which has changed, but each "
                    "rank and worker has a copy of its own\nhint: pass stateful=True to have one "
                    "process read all rows, or stateful=False if the change cannot affect them"
                )
            account.stateful = True

    def _warn_of_skipping(self, lengths: Ints) -> None:
        empty = int((lengths == 0).sum())
        texts = {"empty": f"left out {empty:,} samples with no tokens"} if empty else {}
        if dropped := len(lengths) - empty:
            tokens = int(lengths.sum(dtype=np.int64))
            texts["too long"] = f"dropped {dropped:,} samples as too long, losing {tokens:,} tokens"
        self._warn(len(lengths), texts)

    def _load(self) -> float:
        return sum(float(self._sizing.loads(run.notes).sum()) for run in self._mixer.runs.values())

    def _fill(self) -> None:
        """Read until the runs hold a window and its tail, judging by the latest reads."""
        cursor, load = self._cursor, self._load()
        while (lacking := self._sizing.to_read - load) > 0 and not cursor.account.ended:
            draws = _GROWTH * max(cursor.recent_draws, 1)
            if cursor.recent_load:
                enough = (lacking + self._sizing.step) * cursor.recent_draws / cursor.recent_load
                draws = min(draws, enough + 1)
            draws = self._mixer.draw(draws)
            load, before = self._load(), load
            cursor.recent_draws = cursor.recent_draws / 2 + draws
            cursor.recent_load = cursor.recent_load / 2 + load - before

    def _read(self, requests: Mapping[ShardId, Request]) -> dict[ShardId, Rows]:
        own: dict[ShardId, Rows] = {}

        def read() -> dict[ShardId, Rows]:
            hosted = (key for key in requests if self._host(key) == self._channel.rank)
            own.update(self._workers.read({key: requests[key] for key in hosted}))
            return {key: replace(rows, payloads=[]) for key, rows in own.items()}

        told = {key: rows for some in self._channel.gather(read) for key, rows in some.items()}
        return {key: own.get(key) or told[key] for key in requests if key in told}

    def _host(self, key: ShardId) -> int:
        """A rank that cannot reach the others reads all that they would."""
        return self._mixer.host(key) % self._channel.size

    def _plan(self, lineup: Lineup) -> Position:
        cursor = self._cursor
        number = self._mixer.epoch << 32 | cursor.window  # the planner shuffles by it
        try:
            if not self._saved:
                return Position(plan_window(lineup, self._sizing, number, cursor.account.ended))
            last = cursor.account.ended and cursor.size == len(lineup.notes)
            job = window_job(lineup, self._sizing, cursor.size, last)
            if not served_lengths(job).any():  # under a smaller budget than it was saved with
                return Position(Epoch(job, number))
            return state.resume(job, number, self._saved)
        except ValueError as error:
            raise ValueError(lineup.rename(str(error))) from None

    def _deliver(self, lineup: Lineup, start: Position) -> Window:
        """Fetch the samples of this rank's batches from the ranks that read them."""
        cursor, epoch, size = self._cursor, start.epoch, self._cursor.size
        steps = range(start.step, epoch.steps)
        batches = [batch for step in steps for batch in epoch.batches(step, self._rank)]
        lengths = served_lengths(epoch.job)
        usable = np.flatnonzero(lengths)
        kinds = np.unique(lineup.notes["inputs"][usable], return_index=True)[1]
        telling = sorted({int(lengths.argmax()), *usable[kinds].tolist()})
        entries = itertools.chain(telling, *batches)
        wanted = np.unique([entry.row if isinstance(entry, Piece) else entry for entry in entries])
        if self._channel.size < epoch.job.settings.num_replicas:  # to count the others' labels
            wanted = np.arange(size)

        hosts = np.array([self._host(key) for key in lineup.keys])[lineup.runs[wanted]]
        asked = [wanted[hosts == host] for host in range(self._channel.size)]
        held = [self._mixer.runs[key].payloads for key in lineup.keys]
        answers = [
            [held[run][place] for run, place in np.c_[lineup.runs[n], lineup.places[n]].tolist()]
            for n in self._channel.exchange(asked)
        ]
        payloads = itertools.chain(*self._channel.exchange(answers))
        dataset = _Samples(dict(zip(np.concatenate(asked).tolist(), payloads, strict=True)))
        dataset._format = self._checks.format

        limit = min(epoch.job.settings.limit, epoch.job.settings.max_tokens)
        shown = [Piece(n, 0, limit) if lineup.notes["length"][n] > limit else n for n in telling]
        cursor.runs = {key: (run, run.to_reread()) for key, run in self._mixer.runs.items()}
        return Window(
            cursor.to_text(),
            start,
            dataset,
            batches,
            dataset.__getitems__(shown),
            {about: lineup.rename(text) for about, text in epoch.plan.warnings.items()},
            cursor.account.ended and size == len(lineup.notes),
            cursor.steps_before,
            cursor.rows_before + lineup.rows(size),
        )


def _has_samples(start: Position) -> bool:
    """A window that was saved at its end may have none."""
    left = start.epoch.left
    return len(left.rows.lengths) > 0 and bool(served_lengths(left).any())


class _Samples(PackedDataset):
    """Serves samples, by their numbers in the window, that have already been read."""

    def _read(self, numbers: list[int]) -> list[Row]:
        return [dict(self.dataset[number]) for number in numbers]
