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
from lockstep._data.streams.fixed_readers import FixedReaders
from lockstep._data.streams.messages import ReadResult, Request
from lockstep._data.streams.mixer import Mixer
from lockstep._data.streams.next_window import NextWindow
from lockstep._data.streams.sample_queue import SampleQueue
from lockstep._data.streams.samples import Checks
from lockstep._data.streams.shards import ShardId
from lockstep._data.streams.workers import Workers
from lockstep._data.window import Window
from lockstep._distributed import Channel
from lockstep._errors import InputError

# A read is at most so many times as large as the recent reads, which its size is estimated from.
_MAX_READ_GROWTH = 8


@dataclass(frozen=True)
class Bookmark:
    """Where a window lies in a stream.

    Attributes:
        cursor: The text of the ``Cursor`` from which the window can be read again.
        record: For a window that has not been read again yet, what the loaded state says has been
            consumed of it.
        steps_before: How many steps the epoch had taken before the window's current plan.
        rows_read: How many rows the epoch has up to the end of the window.
    """

    cursor: str
    record: Mapping[str, Any] | None = None
    steps_before: int = 0
    rows_read: int = 0


class StreamPass:
    """Reads and plans one window after another, and fetches this rank's samples for each.

    Args:
        workers: This rank's readers.
        channel: Connects the ranks.
        fixed_readers: The shards that a particular process must read.
        checks: What the readers check of each row.
        rank: This rank.
        epoch: The epoch.
        cursor: Where to start. The pass moves this object from window to window.
        saved: The saved state, if the pass resumes within the cursor's window.
        warn: Reports a window that was left out whole. It takes the window's number of samples,
            and a message for each reason.
    """

    def __init__(
        self,
        workers: Workers,
        channel: Channel,
        fixed_readers: FixedReaders,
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
        progress, readers = cursor.progress, max(workers.options.num_workers, 1)
        self._mixer = Mixer(workers.stream, epoch, progress, fixed_readers, readers, self._read)
        shards = max(map(sum, zip(*progress.shard_counts, strict=True)))
        ranks = min(max(map(len, fixed_readers.partition_ranks)), channel.size)
        self._has_several_readers = shards > 1 and ranks * readers > 1
        begin = partial(workers.begin, checks, epoch, progress.shard_counts[0], fixed_readers)
        channel.together(begin)

    def __iter__(self) -> Iterator[Position]:
        cursor = self._cursor
        has_samples = self._saved is not None
        if self._saved:
            self._mixer.restore(cursor.buffers)
        while True:
            queue, window = self._read_saved_window() if self._saved else self._read_window()
            self._watch_for_state()
            if not len(queue):
                break
            cursor.size, step = len(window.problem), 0
            if self._saved and window.known_plan:
                window, step = self._channel.together(partial(state.resume, window, self._saved))
            if self._saved and not step:  # What is left of the window has a new plan.
                cursor.steps_before += self._saved["step"]

            position = None
            if len(window.left) and window.left.kept_lengths.any():
                position = self._deliver(queue, window, step)
            elif not self._saved:
                self._warn_of_skipping(window.problem.spans.lengths)
            self._move_past(queue, cursor.size)
            if position and position.window:
                cursor.steps_before += position.window.steps
                has_samples = True
                yield position
        if cursor.rows_before and not has_samples:
            raise InputError(
                f"all {cursor.rows_before:,} rows of the stream are empty or too long, so none "
                "would be left",
                "raise max_tokens or max_length, or choose another too_long",
                ["max_tokens", "max_length", "too_long"],
            )

    def _read_window(self) -> tuple[SampleQueue, Window]:
        """Read until the planner has enough for a window. Earlier reads size the next read."""
        cursor = self._cursor
        queue, found = self._ask_planner()
        while found.lacking:
            draws = _MAX_READ_GROWTH * max(cursor.recent_draws, 1)
            if cursor.recent_load:
                enough = (
                    (found.lacking + found.step_load) * cursor.recent_draws / cursor.recent_load
                )
                draws = min(draws, enough + 1)
            draws, load_before = self._mixer.draw(draws), found.load
            queue, found = self._ask_planner()
            cursor.recent_draws = cursor.recent_draws / 2 + draws
            cursor.recent_load = cursor.recent_load / 2 + found.load - load_before
        return queue, found.window

    def _read_saved_window(self) -> tuple[SampleQueue, Window]:
        queue, found = self._ask_planner(self._cursor.size)
        return queue, found.window

    def _ask_planner(self, saved_size: int | None = None) -> tuple[SampleQueue, NextWindow]:
        """Have the planner choose the next window, or plan a saved window of a known size."""
        cursor, settings = self._cursor, self._checks.settings
        queue = SampleQueue(self._mixer, settings.group_size)
        size = len(queue) if saved_size is None else saved_size
        ask = partial(
            NextWindow.of,
            queue.problem(settings).first(size),
            queue.infos["bytes"][:size],
            number=self._mixer.epoch << 32 | cursor.window,
            ended=cursor.progress.ended and size == len(queue),
            whole=saved_size is not None,
        )
        return queue, self._channel.together(ask)

    def _move_past(self, queue: SampleQueue, size: int) -> None:
        """Forget the samples of a window, and move the cursor on to the next window."""
        cursor, buffers = self._cursor, self._mixer.buffers
        cursor.rows_before += queue.count_rows(size)
        taken = np.bincount(queue.buffer_numbers[:size], minlength=len(queue.keys))
        for key, samples in zip(queue.keys, taken.tolist(), strict=True):
            buffers[key].consume(samples, self._checks.settings.group_size or 1)
            if buffers[key].ended and not len(buffers[key].infos):
                del buffers[key]
        cursor.window, self._saved = cursor.window + 1, None

    def _watch_for_state(self) -> None:
        """Look for state that did not show in the first rows, before the window is trained on."""
        progress = self._cursor.progress
        if progress.stateful or not self._workers.stream.code.functions:
            return
        if names := set().union(*self._channel.gather(self._workers.changed_variables)):
            if self._has_several_readers:
                raise InputError(
                    f"a function of the stream reads {min(names)}, which has changed, but each "
                    "rank and worker has a copy of its own",
                    "pass stateful=True to have one process read all rows, or stateful=False if "
                    "the change cannot affect them",
                    ["stateful"],
                )
            progress.stateful = True

    def _warn_of_skipping(self, lengths: Ints) -> None:
        empty = int((lengths == 0).sum())
        messages = {"empty": f"left out {empty:,} samples with no tokens"} if empty else {}
        if dropped := len(lengths) - empty:
            tokens = int(lengths.sum(dtype=np.int64))
            messages["too long"] = (
                f"dropped {dropped:,} samples as too long, losing {tokens:,} tokens"
            )
        self._warn(len(lengths), messages)

    def _read(self, requests: Mapping[ShardId, Request]) -> dict[ShardId, ReadResult]:
        """Answer the requests for this rank's shards, and learn the other ranks' answers."""
        own: dict[ShardId, ReadResult] = {}

        def read() -> dict[ShardId, ReadResult]:
            keys = (key for key in requests if self._reading_rank(key) == self._channel.rank)
            own.update(self._workers.read({key: requests[key] for key in keys}))
            return {key: replace(result, samples=[]) for key, result in own.items()}

        results = {key: each for some in self._channel.gather(read) for key, each in some.items()}
        results.update(own)
        return {key: results[key] for key in requests if key in results}

    def _reading_rank(self, key: ShardId) -> int:
        """Return the rank that reads a shard. A rank that cannot reach the others reads all."""
        return self._mixer.reading_rank(key) % self._channel.size

    def _deliver(self, queue: SampleQueue, window: Window, step: int) -> Position:
        """Give a window the samples that this rank needs, and return where to enter the window."""
        cursor, problem = self._cursor, window.problem
        samples: dict[int, Row] = {}
        examples: dict[str, int] = {}
        rows = SamplesInMemory(samples, self._checks.format)
        window = replace(window, rows=rows, examples=examples)  # Both are filled below.

        usable = np.flatnonzero(problem.kept_lengths)
        # For the model's check, every rank gets one sample with each set of inputs.
        kinds = usable[np.unique(queue.infos["inputs"][usable], return_index=True)[1]].tolist()
        batches = map(row_numbers, window.prepare(step, self._rank))
        wanted = np.unique([*problem.sample_numbers(kinds), *itertools.chain(*batches)])
        if self._channel.size < problem.settings.num_replicas:
            # A rank that cannot reach the others has to count their labels itself.
            wanted = np.arange(len(problem))
        samples.update(self._fetch(queue, wanted))
        examples.update(examples_in((number, samples[number]) for number in kinds))

        cursor.buffers = {
            key: (each, each.to_reread()) for key, each in self._mixer.buffers.items()
        }
        rows_read = cursor.rows_before + queue.count_rows(len(problem))
        bookmark = Bookmark(cursor.to_text(), None, cursor.steps_before, rows_read)
        return Position(self._mixer.epoch, window, step, bookmark)

    def _fetch(self, queue: SampleQueue, wanted: Ints) -> dict[int, Row]:
        """Get some samples from the ranks that read them, and send those ranks what they want."""
        buffer_ranks = np.array([self._reading_rank(key) for key in queue.keys])
        ranks = buffer_ranks[queue.buffer_numbers[wanted]]
        asked = [wanted[ranks == rank] for rank in range(self._channel.size)]
        held = [self._mixer.buffers[key].samples for key in queue.keys]

        def look_up(numbers: Ints) -> list[Row]:
            buffers, indices = queue.buffer_numbers[numbers], queue.indices[numbers]
            places = zip(buffers.tolist(), indices.tolist(), strict=True)
            return [held[buffer][index] for buffer, index in places]

        answers = [look_up(numbers) for numbers in self._channel.exchange(asked)]
        samples = itertools.chain(*self._channel.exchange(answers))
        return dict(zip(np.concatenate(asked).tolist(), samples, strict=True))
