"""The source of a stream."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from lockstep import _distributed
from lockstep._data import state
from lockstep._data.plans.spans import WHOLE
from lockstep._data.position import Position
from lockstep._data.ranks import Ranks
from lockstep._data.rows.format import Format
from lockstep._data.settings import Settings
from lockstep._data.sources import Source
from lockstep._data.sources.whole import window_of_rows
from lockstep._data.streams.ahead import Ahead
from lockstep._data.streams.cursor import Cursor
from lockstep._data.streams.division import by_rank, divide, open_stream
from lockstep._data.streams.feed import Bookmark, Feed
from lockstep._data.streams.migration import migrate
from lockstep._data.streams.mixer import Account
from lockstep._data.streams.peek import peek
from lockstep._data.streams.pins import Pins
from lockstep._data.streams.samples import Checks, check_alone
from lockstep._data.streams.workers import Doubts, Options, Workers
from lockstep._data.window import Window
from lockstep._distributed import Channel

FORMAT, VERSION = "lockstep.stream", 2

_FIELDS = {"epoch": int, "finished": bool, "cursor": str}
_NOTHING_CONSUMED = {"step": 0, "piece_sizes": [WHOLE], "consumed": [bytes(1)]}


class StreamSource(Source):
    """Reads a stream a window at a time. Its preview is the first rows of the stream.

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
            options = Options.of(loading)
            alone = ranks.size > 1 and not group
            stream = open_stream(dataset, 0 if by_rank(divided) else ranks.size, alone)
            facts.update(settings.facts(), num_workers=options.num_workers)
        self._channel = Channel(group)
        self._division = divide(stream, self._channel, ranks.size, options.num_workers, divided)
        doubts = Doubts(division=divided is None, state=self._stateful is None)
        self._workers = Workers(stream, options, settings.seed, ranks.rank, doubts)
        check = partial(check_alone, format)
        self._peek = peek(self._workers, self._channel, self._division, check, self._stateful)
        self._warn_of_state(ranks.size * max(options.num_workers, 1))
        self._ahead: Ahead[Position] | None = None

        self._first = window_of_rows(self._peek.rows, format, _without_groups(settings), None)
        self.rows, self.some_rows = self._first.rows, list(self._first.rows.dataset)

    def _warn_of_state(self, readers: int) -> None:
        sources = self._workers.stream.sources
        shards = sum(len(source.shards) for source in sources)
        opens_several = readers > 1 or any(source.shuffled_shards > 1 for source in sources)
        if self._peek.state and self._ranks.rank == 0 and shards > 1 and opens_several:
            warnings.warn(
                f"a function of the stream keeps state in {min(self._peek.state)}, so one process "
                "reads the shards one after another; if that state is only a cache, pass "
                "stateful=False",
                stacklevel=5,
            )

    def preview(self, settings: Settings) -> Window:
        """Never refuse a row that is too long, since the pass will do so and name its shard."""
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
        """Each window is prepared in the background, while the one before it is served."""
        if self._ahead:
            self._ahead.close(patience=None)
        if start.is_finished:
            return
        rank, checks = self._ranks.rank, Checks(self.rows._format, settings)
        cursor = self._cursor_at(start, settings.shuffle)
        saved = self.save(start) if start.bookmark else None
        warn = partial(_warn, set(), rank)
        pins = self._pins_for(cursor.account)
        feed = Feed(
            self._workers, self._channel, pins, checks, rank, start.epoch, cursor, saved, warn
        )
        ahead = self._ahead = Ahead(iter(feed), self._workers.stopping.set)
        try:
            while position := ahead.take():
                window = position.window
                assert window
                warn(len(window.problem), window.plan.warnings, window.is_last)
                yield position
        finally:
            if ahead.close() and ahead is self._ahead:
                self._workers.close()

    def _cursor_at(self, position: Position, shuffle: bool) -> Cursor:
        if position.bookmark:
            cursor = Cursor.from_text(position.bookmark.cursor)
        else:
            account = Account.fresh(self._division.counts, shuffle)
            cursor = Cursor(self._division.identity, self._group_size, account)
        found = cursor.account.stateful or bool(self._peek.state)
        cursor.account.stateful = found if self._stateful is None else self._stateful
        return cursor

    def _pins_for(self, account: Account) -> Pins:
        """Return the shards that must be read where the peek or the functions' state is."""
        pins = self._peek.pins
        self._peek = replace(self._peek, pins=replace(pins, shards=[]))  # for the later passes
        if not account.stateful:
            return pins
        readers = pins.readers if self._peek.state else [0] * len(pins.readers)
        return Pins(pins.hosts, readers, None)

    @cached_property
    def _length(self) -> int | None:
        """The rows of all parts together, if the stream has a length."""
        try:
            own = len(self.dataset)
        except (TypeError, NotImplementedError):
            own = None
        lengths = _distributed.gather(own, self._ranks.reachable)
        parts = [lengths[hosts[0]] for hosts in self._division.hosts]
        return None if None in parts else sum(filter(None, parts))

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
            weights = [source.weight for source in self._workers.stream.sources]
            cursor = migrate(cursor, self._division, weights)
            text = cursor.to_text()
        self._check_same(cursor)
        bookmark = Bookmark(text, record={name: saved[name] for name in _NOTHING_CONSUMED})
        return Position(saved["epoch"], bookmark=bookmark, has_ended=saved["finished"])

    def _check_same(self, cursor: Cursor) -> None:
        parts, saved_parts = len(self._division.hosts), len(cursor.account.counts[0])
        if parts != saved_parts:
            raise ValueError(
                f"the stream came divided into {saved_parts} when the state was saved, and now "
                f"into {parts}, so what is left of it is unknown\nhint: resume as it was divided; "
                "a loader that is given the whole stream resumes on any number of ranks"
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
    warned: set[str], rank: int, samples: int, texts: dict[str, str], last: bool = False
) -> None:
    """Report what a window of so many samples leaves out, unless an earlier one has done so."""
    for about in sorted(texts.keys() - warned) if rank == 0 else ():
        warned.add(about)
        later = "" if last else "; later windows are not reported"
        warnings.warn(f"in a window of {samples:,} samples: {texts[about]}{later}", stacklevel=6)
