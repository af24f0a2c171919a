"""The loader's ``Source`` for a stream, which starts each pass and saves and loads positions."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from lockstep import _distributed
from lockstep._data import state
from lockstep._data.plans.common_prefix import find_common_prefix
from lockstep._data.plans.spans import WHOLE
from lockstep._data.position import Position
from lockstep._data.ranks import Ranks
from lockstep._data.rows.format import Format
from lockstep._data.settings import Settings
from lockstep._data.sources import Source
from lockstep._data.sources.whole import window_of_rows
from lockstep._data.streams.cursor import Cursor
from lockstep._data.streams.division import find_division, is_divided_by_rank
from lockstep._data.streams.fixed_readers import FixedReaders
from lockstep._data.streams.migration import migrate
from lockstep._data.streams.mixture_progress import MixtureProgress
from lockstep._data.streams.opening import open_stream
from lockstep._data.streams.peek import peek
from lockstep._data.streams.samples import Checks, check_first_row
from lockstep._data.streams.stream_pass import Bookmark, StreamPass
from lockstep._data.streams.threads import Prefetcher
from lockstep._data.streams.worker_process import WorkerOptions
from lockstep._data.streams.workers import WatchFor, Workers
from lockstep._data.window import Window
from lockstep._distributed import Channel
from lockstep._errors import InputError

FORMAT, VERSION = "lockstep.stream", 2

_FIELDS = {"epoch": int, "finished": bool, "cursor": str}
_NOTHING_CONSUMED = {"step": 0, "piece_sizes": [WHOLE], "consumed": [bytes(1)]}


class StreamSource(Source):
    """Reads a stream one window at a time. The preview holds the first rows of the stream.

    Args:
        loading: The arguments of DataLoader that say how workers read.
    """

    has_length = False

    def __init__(
        self,
        dataset: Any,
        format: Format,
        settings: Settings,
        ranks: Ranks,
        loading: Mapping[str, Any],
    ) -> None:
        self.dataset, self._ranks = dataset, ranks
        self._group_size, self._stateful = settings.group_size, settings.stateful
        group, divided = ranks.reachable, settings.divided
        with _distributed.agreement(group) as facts:
            options = WorkerOptions.of(loading)
            alone = ranks.size > 1 and not group
            stream = open_stream(dataset, 0 if is_divided_by_rank(divided) else ranks.size, alone)
            facts.update(settings.facts(), num_workers=options.num_workers)
        self._channel = Channel(group)
        self._division = find_division(
            stream, self._channel, ranks.size, options.num_workers, divided
        )
        watch_for = WatchFor(division=divided is None, state=self._stateful is None)
        self._workers = Workers(stream, options, settings.seed, ranks.rank, watch_for)
        check = partial(check_first_row, format)
        self._peek = peek(self._workers, self._channel, self._division, check, self._stateful)
        self._warn_of_state(ranks.size * max(options.num_workers, 1))
        self._prefetcher: Prefetcher[Position] | None = None

        self._first = window_of_rows(self._peek.rows, format, _without_groups(settings), None)
        self.rows, self.some_rows = self._first.rows, list(self._first.rows.dataset)

    def _warn_of_state(self, readers: int) -> None:
        """Warn if state in the user's functions makes reading slower, or mixes the rows less."""
        components = self._workers.stream.components
        shards = sum(len(component.shards) for component in components)
        opens_several = readers > 1 or any(each.shuffled_shards > 1 for each in components)
        if self._peek.state_variables and self._ranks.rank == 0 and shards > 1 and opens_several:
            warnings.warn(
                f"a function of the stream keeps state in {min(self._peek.state_variables)}, so "
                "one process reads the shards one after another; if that state is only a cache, "
                "pass stateful=False",
                stacklevel=5,
            )

    def preview(self, settings: Settings) -> Window:
        """Return the first rows. A row that is too long is left for the pass, which can name it."""
        too_long = settings.too_long
        if too_long in ("error", "drop"):
            lengths = self._first.problem.spans.lengths
            some_fit = ((lengths > 0) & (lengths <= settings.limit)).any()
            too_long = "drop" if some_fit else "truncate"
        return self._first.with_settings(replace(_without_groups(settings), too_long=too_long))

    def start_of(self, epoch: int, settings: Settings) -> Position:
        return Position(epoch)

    def facts(self, start: Position) -> dict[str, Any]:
        saved = self.save(start)
        checksum = saved["cursor"].partition(" ")[0]
        place = checksum, saved["step"], saved["finished"]
        return {"the epoch": start.epoch, "the place in the stream": place}

    def windows(self, start: Position, settings: Settings) -> Iterator[Position]:
        """Yield the windows of a pass. Each is prepared while the previous one is served."""
        if self._prefetcher:
            self._prefetcher.close(timeout=None)
        if start.is_finished:
            return
        prefix = find_common_prefix(self.some_rows, self.rows._format, settings)
        rank, checks = self._ranks.rank, Checks(self.rows._format, settings, prefix)
        cursor = self._cursor_at(start, settings.shuffle)
        saved = self.save(start) if start.bookmark else None
        warn = partial(_warn, set(), rank)
        fixed = self._take_fixed_readers(cursor.progress)
        windows = StreamPass(
            self._workers, self._channel, fixed, checks, rank, start.epoch, cursor, saved, warn
        )
        prefetcher = self._prefetcher = Prefetcher(iter(windows), self._workers.abandoned.set)
        try:
            while position := prefetcher.take():
                window = position.window
                assert window
                warn(len(window.problem), window.plan.warnings, window.is_last)
                yield position
        finally:
            if prefetcher.close() and prefetcher is self._prefetcher:
                self._workers.close()

    def _cursor_at(self, position: Position, shuffle: bool) -> Cursor:
        if position.bookmark:
            cursor = Cursor.from_text(position.bookmark.cursor)
        else:
            progress = MixtureProgress.at_start(self._division.shard_counts, shuffle)
            cursor = Cursor(self._division.identity, self._group_size, progress)
        found = cursor.progress.stateful or bool(self._peek.state_variables)
        cursor.progress.stateful = found if self._stateful is None else self._stateful
        return cursor

    def _take_fixed_readers(self, progress: MixtureProgress) -> FixedReaders:
        """Return the shards that must be read where the peeked rows or the functions' state are.

        Only the first pass uses the peeked rows, so later calls leave their shards out.
        """
        fixed = self._peek.fixed_readers
        self._peek = replace(self._peek, fixed_readers=replace(fixed, shard_counts=[]))
        if not progress.stateful:
            return fixed
        readers = fixed.readers if self._peek.state_variables else [0] * len(fixed.readers)
        return FixedReaders(fixed.partition_ranks, readers, None)

    @cached_property
    def _length(self) -> int | None:
        """The number of rows in all partitions together, if the stream has a length."""
        try:
            own = len(self.dataset)
        except (TypeError, NotImplementedError):
            own = None
        lengths = _distributed.gather(own, self._ranks.reachable)
        by_partition = [lengths[ranks[0]] for ranks in self._division.partition_ranks]
        return None if None in by_partition else sum(filter(None, by_partition))

    def estimate_steps(self, reached: Position, settings: Settings) -> tuple[int, int | None]:
        rows, window, bookmark = self._length, reached.window, reached.bookmark
        taken = bookmark.steps_before + reached.step if window else 0
        planned = bookmark.steps_before + window.steps if window else 0
        if reached.is_finished or (window and window.is_last):
            return taken, planned
        if rows is None:
            return taken, None
        if window:
            return taken, max(math.ceil(planned * rows / bookmark.rows_read), planned + 1)
        tokens = rows * int(self._first.problem.spans.lengths.sum()) / len(self._peek.rows)
        batches = settings.gradient_accumulation_steps * settings.num_replicas
        return taken, math.ceil(tokens / (batches * settings.max_tokens))

    def save(self, position: Position) -> dict[str, Any]:
        cursor, record = "", _NOTHING_CONSUMED
        if position.bookmark and not position.is_finished:
            cursor, window = position.bookmark.cursor, position.window
            record = state.record(window, position.step) if window else position.bookmark.record
        own = {"epoch": position.epoch, "finished": position.is_finished, "cursor": cursor}
        return {"format": FORMAT, "version": VERSION, **own, **record}

    def load(self, saved: Mapping[str, Any], settings: Settings) -> Position:
        is_version_1 = isinstance(saved, Mapping) and saved.get("version") == 1
        state.check_form(saved, FORMAT, 1 if is_version_1 else VERSION, _FIELDS)
        if not saved["cursor"]:
            return Position(saved["epoch"], has_ended=saved["finished"])
        text = saved["cursor"]
        cursor = Cursor.from_text(text)
        if is_version_1:
            weights = [component.weight for component in self._workers.stream.components]
            cursor = migrate(cursor, self._division, weights)
            text = cursor.to_text()
        self._check_same_stream(cursor)
        bookmark = Bookmark(text, record={name: saved[name] for name in _NOTHING_CONSUMED})
        return Position(saved["epoch"], bookmark=bookmark, has_ended=saved["finished"])

    def _check_same_stream(self, cursor: Cursor) -> None:
        """Refuse a cursor that was saved for another stream."""
        partitions, saved = (
            len(self._division.partition_ranks),
            len(cursor.progress.shard_counts[0]),
        )
        if partitions != saved:
            raise InputError(
                f"the stream came divided into {saved} when the state was saved, and now into "
                f"{partitions}, so what is left of it is unknown",
                "resume as it was divided; a loader that is given the whole stream resumes on any "
                "number of ranks",
            )
        if cursor.identity != self._division.identity:
            raise state.another_data_set(
                "the stream has other shards, or has them in another order"
            )
        if cursor.group_size != self._group_size:
            raise state.another_data_set(f"its group_size was {cursor.group_size}")


def _without_groups(settings: Settings) -> Settings:
    """Return settings for the stream's first rows, which may end in the middle of a group."""
    return replace(settings, group_size=None, has_groups=False, drop_last=False)


def _warn(
    warned: set[str], rank: int, samples: int, messages: dict[str, str], last: bool = False
) -> None:
    """Report what a window leaves out, skipping each reason that has been reported before."""
    for reason in sorted(messages.keys() - warned) if rank == 0 else ():
        warned.add(reason)
        later = "" if last else "; later windows are not reported"
        warnings.warn(
            f"in a window of {samples:,} samples: {messages[reason]}{later}", stacklevel=6
        )
