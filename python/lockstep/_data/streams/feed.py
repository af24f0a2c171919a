"""Makes the windows of one pass over a stream. All ranks do so together, in the background."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lockstep._data import state
from lockstep._data.arrays import Ints
from lockstep._data.plans.batch import row_numbers
from lockstep._data.position import Position
from lockstep._data.rows.dataset import SamplesInMemory
from lockstep._data.rows.row import Row, examples_in
from lockstep._data.streams.cursor import Cursor
from lockstep._data.streams.lineup import Lineup, NextWindow
from lockstep._data.streams.mixer import Mixer
from lockstep._data.streams.pins import Pins
from lockstep._data.streams.reader import Request, Rows, ShardId
from lockstep._data.streams.samples import Checks
from lockstep._data.streams.workers import Workers
from lockstep._data.window import Window
from lockstep._distributed import Channel
from lockstep._errors import InputError

_GROWTH = 8  # the most by which a read exceeds those that its size is estimated from


@dataclass(frozen=True)
class Bookmark:
    """Where a window lies in a stream.

    Attributes:
        cursor: The text of the ``Cursor`` from which the window can be read again.
        record: What a loaded state says has been consumed of the window, which is yet to be read.
        steps_before: The steps that the epoch had before the window's present plan.
        rows_read: The rows of the epoch, up to the end of the window.
    """

    cursor: str
    record: Mapping[str, Any] | None = None
    steps_before: int = 0
    rows_read: int = 0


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
        rank: int,
        epoch: int,
        cursor: Cursor,
        saved: Mapping[str, Any] | None,
        warn: Callable[[int, dict[str, str]], None],
    ) -> None:
        self._workers, self._channel, self._checks = workers, channel, checks
        self._rank, self._cursor, self._saved = rank, cursor, saved
        self._warn = warn
        readers = max(workers.options.num_workers, 1)
        self._mixer = Mixer(workers.stream, epoch, cursor.account, pins, readers, self._read)
        shards = max(map(sum, zip(*cursor.account.counts, strict=True)))
        ranks = min(max(map(len, pins.hosts)), channel.size)
        self._shares_work = shards > 1 and ranks * readers > 1
        channel.together(partial(workers.begin, checks, epoch, cursor.account.counts[0], pins))

    def __iter__(self) -> Iterator[Position]:
        cursor = self._cursor
        served = self._saved is not None
        if self._saved:
            self._mixer.restore(cursor.runs)
        while True:
            lineup, window = self._read_saved_window() if self._saved else self._read_window()
            self._watch_for_state()
            if not len(lineup.notes):
                break
            cursor.size, step = len(window.problem), 0
            if self._saved and window.known_plan:
                window, step = self._channel.together(partial(state.resume, window, self._saved))
            if self._saved and not step:  # What is left of the window has a new plan.
                cursor.steps_before += self._saved["step"]

            position = None
            if len(window.left) and window.left.kept_lengths.any():
                position = self._deliver(lineup, window, step)
            elif not self._saved:
                self._warn_of_skipping(window.problem.spans.lengths)
            self._move_past(lineup, cursor.size)
            if position and position.window:
                cursor.steps_before += position.window.steps
                served = True
                yield position
        if cursor.rows_before and not served:
            raise InputError(
                f"all {cursor.rows_before:,} rows of the stream are empty or too long, so none "
                "would be left",
                "raise max_tokens or max_length, or choose another too_long",
                ["max_tokens", "max_length", "too_long"],
            )

    def _read_window(self) -> tuple[Lineup, Window]:
        """Read until the planner has enough for a window. Earlier reads say how much to ask for."""
        cursor = self._cursor
        lineup, found = self._ask_planner()
        while found.lacking:
            draws = _GROWTH * max(cursor.recent_draws, 1)
            if cursor.recent_load:
                enough = (found.lacking + found.step) * cursor.recent_draws / cursor.recent_load
                draws = min(draws, enough + 1)
            draws, load_before = self._mixer.draw(draws), found.load
            lineup, found = self._ask_planner()
            cursor.recent_draws = cursor.recent_draws / 2 + draws
            cursor.recent_load = cursor.recent_load / 2 + found.load - load_before
        return lineup, found.window

    def _read_saved_window(self) -> tuple[Lineup, Window]:
        lineup, found = self._ask_planner(self._cursor.size)
        return lineup, found.window

    def _ask_planner(self, saved_size: int | None = None) -> tuple[Lineup, NextWindow]:
        cursor, settings = self._cursor, self._checks.settings
        lineup = Lineup(self._mixer, settings.group_size)
        size = len(lineup.notes) if saved_size is None else saved_size
        ask = partial(
            NextWindow.of,
            lineup.problem(settings).first(size),
            lineup.notes["bytes"][:size],
            number=self._mixer.epoch << 32 | cursor.window,
            ended=cursor.account.ended and size == len(lineup.notes),
            whole=saved_size is not None,
        )
        return lineup, self._channel.together(ask)

    def _move_past(self, lineup: Lineup, size: int) -> None:
        """Forget the samples of a window, and move the cursor on to the next window."""
        cursor, runs = self._cursor, self._mixer.runs
        cursor.rows_before += lineup.rows(size)
        taken = np.bincount(lineup.runs[:size], minlength=len(lineup.keys))
        for key, samples in zip(lineup.keys, taken.tolist(), strict=True):
            runs[key].consume(samples, self._checks.settings.group_size or 1)
            if runs[key].ended and not len(runs[key].notes):
                del runs[key]
        cursor.window, self._saved = cursor.window + 1, None

    def _watch_for_state(self) -> None:
        """Catch functions whose state did not show in the first rows, before any is trained on."""
        account = self._cursor.account
        if account.stateful or not self._workers.stream.code.functions:
            return
        if names := set().union(*self._channel.gather(self._workers.changed)):
            if self._shares_work:
                raise InputError(
                    f"a function of the stream reads {min(names)}, which has changed, but each "
                    "rank and worker has a copy of its own",
                    "pass stateful=True to have one process read all rows, or stateful=False if "
                    "the change cannot affect them",
                    ["stateful"],
                )
            account.stateful = True

    def _warn_of_skipping(self, lengths: Ints) -> None:
        empty = int((lengths == 0).sum())
        texts = {"empty": f"left out {empty:,} samples with no tokens"} if empty else {}
        if dropped := len(lengths) - empty:
            tokens = int(lengths.sum(dtype=np.int64))
            texts["too long"] = f"dropped {dropped:,} samples as too long, losing {tokens:,} tokens"
        self._warn(len(lengths), texts)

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

    def _deliver(self, lineup: Lineup, window: Window, step: int) -> Position:
        """Give a window the samples that this rank needs, and return where to enter the window."""
        cursor, problem = self._cursor, window.problem
        samples: dict[int, Row] = {}
        examples: dict[str, int] = {}
        rows = SamplesInMemory(samples, self._checks.format)
        window = replace(window, rows=rows, examples=examples)  # Its plan says how to fill these.

        usable = np.flatnonzero(problem.kept_lengths)
        # For the model's check, every rank gets one sample with each set of inputs.
        kinds = usable[np.unique(lineup.notes["inputs"][usable], return_index=True)[1]].tolist()
        batches = map(row_numbers, window.prepare(step, self._rank))
        wanted = np.unique([*problem.sample_numbers(kinds), *itertools.chain(*batches)])
        if self._channel.size < problem.settings.num_replicas:  # It counts the others' labels too.
            wanted = np.arange(len(problem))
        samples.update(self._fetch(lineup, wanted))
        examples.update(examples_in((number, samples[number]) for number in kinds))

        cursor.runs = {key: (run, run.to_reread()) for key, run in self._mixer.runs.items()}
        rows_read = cursor.rows_before + lineup.rows(len(problem))
        bookmark = Bookmark(cursor.to_text(), None, cursor.steps_before, rows_read)
        return Position(self._mixer.epoch, window, step, bookmark)

    def _fetch(self, lineup: Lineup, wanted: Ints) -> dict[int, Row]:
        """Get some samples from the ranks that read them, and send those ranks what they want."""
        hosts = np.array([self._host(key) for key in lineup.keys])[lineup.runs[wanted]]
        asked = [wanted[hosts == host] for host in range(self._channel.size)]
        held = [self._mixer.runs[key].payloads for key in lineup.keys]
        answers = []
        for numbers in self._channel.exchange(asked):
            runs, indices = lineup.runs[numbers].tolist(), lineup.places[numbers].tolist()
            answers.append([held[run][index] for run, index in zip(runs, indices, strict=True)])
        samples = itertools.chain(*self._channel.exchange(answers))
        return dict(zip(np.concatenate(asked).tolist(), samples, strict=True))
