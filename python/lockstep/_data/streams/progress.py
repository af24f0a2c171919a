"""The one owner of the position in a stream."""

import math
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from lockstep import _distributed
from lockstep._data import state
from lockstep._data.arguments import as_limit
from lockstep._data.plans.plan import Settings
from lockstep._data.plans.spans import WHOLE
from lockstep._data.rows.format import Format, format_for
from lockstep._data.rows.mistakes import Vocabulary
from lockstep._data.rows.read import read_row
from lockstep._data.state import Position
from lockstep._data.streams.ahead import Ahead
from lockstep._data.streams.cursor import Cursor
from lockstep._data.streams.division import Divided, by_rank, divide, open_stream
from lockstep._data.streams.feed import Feed, Window
from lockstep._data.streams.migration import migrate
from lockstep._data.streams.mixer import Account
from lockstep._data.streams.peek import peek
from lockstep._data.streams.pins import Pins
from lockstep._data.streams.samples import Checks, check_alone
from lockstep._data.streams.window import Sizing
from lockstep._data.streams.workers import Doubts, Options, Workers
from lockstep._distributed import Channel
from lockstep._model.info import ModelInfo

FORMAT, VERSION = "lockstep.stream", 2

_RANKS = "num_replicas", "rank", "process_group", "device_mesh"
_FIELDS = {"epoch": int, "finished": bool, "cursor": str}
_UNTOUCHED = {"step": 0, "piece_sizes": [WHOLE], "consumed": [bytes(1)]}


@dataclass(frozen=True)
class Place:
    """A point in an epoch: in the window of ``cursor``, or without one at the start or the end.

    Attributes:
        within: The point in that window, or the state of it.
    """

    epoch: int
    cursor: str = ""
    within: Position | Mapping[str, Any] | None = None
    finished: bool = False


@dataclass(frozen=True)
class StreamOptions:
    """The loader's arguments that say how to read a stream."""

    window: int | None
    divided: Divided
    stateful: bool | None
    group_size: int | None
    check_isolation: bool
    workers: Options


class StreamProgress:
    """Does for a stream what ``Progress`` does for a dataset.

    A loader tries its model on ``first_rows``, as if they were the dataset, and settles the layout
    and the cost with them.

    Args:
        planning: The loader's arguments for its sampler.
    """

    steps_left = None

    def __init__(
        self,
        dataset: Any,
        models: list[ModelInfo],
        ignored: frozenset[str],
        planning: Mapping[str, Any],
        arguments: StreamOptions,
    ) -> None:
        window, divided, stateful, group_size, checks, options = vars(arguments).values()
        ranks, self._rank, group = _distributed.find_ranks(*map(planning.get, _RANKS))
        group = self._group = _distributed.reachable(group, ranks)
        self._vocabulary = Vocabulary.of(models) if checks else None
        self._format = format_for(models, [], ignored)
        self._own = {
            "too_long": str(planning.get("too_long", "error")),
            "drop_last": bool(planning.get("drop_last")),
        }
        with _distributed.agreement(group) as facts:
            self._window = as_limit("window", window)
            self._group_size = as_limit("group_size", group_size)
            alone = ranks > 1 and not group
            stream = open_stream(dataset, 0 if by_rank(divided) else ranks, alone)
            facts.update(self._own, window=window, group_size=group_size, divided=divided)
            facts.update(num_workers=options.num_workers, stateful=stateful)
        self._channel = Channel(group)
        self._division = divide(stream, self._channel, ranks, options.num_workers, divided)
        doubts = Doubts(division=divided is None, state=stateful is None)
        self._workers = Workers(stream, options, planning.get("seed", 0), self._rank, doubts)
        check = partial(check_alone, self._format, self._vocabulary)
        self._peek = peek(self._workers, self._channel, self._division, check, stateful)
        self.first_rows = self._peek.rows
        self._dataset, self._stateful = dataset, stateful
        self._warn_of_state(ranks * max(options.num_workers, 1))
        self._ahead: Ahead[Window] | None = None
        self._window_served: Window | None = None
        self._start_at(Place(0))

    def _warn_of_state(self, readers: int) -> None:
        sources = self._workers.stream.sources
        shards = sum(len(source.shards) for source in sources)
        opens_several = readers > 1 or any(source.shuffled_shards > 1 for source in sources)
        if self._peek.state and self._rank == 0 and shards > 1 and opens_several:
            warnings.warn(
                f"a function of the stream keeps state in {min(self._peek.state)}, so one process "
                "reads the shards one after another; if that state is only a cache, pass "
                "stateful=False",
                stacklevel=4,
            )

    def for_first_rows(self, max_tokens: int, max_length: int | None) -> dict[str, Any]:
        """Return arguments under which they can be planned. Reading will name any too long."""
        too_long = self._own["too_long"]
        if too_long in ("error", "drop"):
            rows = (read_row(row, "", self._format.for_rows([row])) for row in self.first_rows)
            room = min(max_tokens, max_length or max_tokens)
            too_long = "drop" if any(0 < len(r["input_ids"]) <= room for r in rows) else "truncate"
        return {"too_long": too_long, "drop_last": False}

    def _start_at(self, place: Place) -> None:
        self.start = self.reached = place
        self._finished, self._window_served = False, None
        self._steps_taken = 0

    @property
    def epoch(self) -> int:
        return self.start.epoch

    def set_epoch(self, number: int) -> None:
        """Lightning calls this when the pass has begun, so the same epoch must change nothing."""
        self._finished = False
        if number != self.epoch:
            self._start_at(Place(number))

    def open(self) -> None:
        """Note that a pass was asked for, which changes nothing here."""

    def begin(self) -> dict[str, Any]:
        """Begin a pass, and return what ranks must agree on."""
        if self._finished:
            self.set_epoch(self.epoch + 1)
        self.reached, self._finished = self.start, self.start.finished
        saved = self.save(self.start)
        place = saved["cursor"][:8], saved["step"], saved["finished"]
        return {"the epoch": self.epoch, "the place in the stream": place}

    def windows(
        self, settings: Settings, format: Format, columns: Sequence[str] | None
    ) -> Iterator[Window]:
        """Yield the windows of the pass that was begun, preparing each during the one before."""
        if self._ahead:
            self._ahead.close(patience=None)
        start, settings = self.start, replace(settings, **self._own)  # type: ignore[arg-type]
        if start.finished:
            return
        checks = Checks(format, self._vocabulary, settings, columns, self._group_size)
        cursor = self._cursor_at(start, settings.shuffle)
        saved = self.save(start) if start.cursor else None
        warn = partial(_warn, set(), self._rank)
        parties = self._workers, self._channel, self._pins_for(cursor.account)
        sizing = Sizing(settings, self._window)
        feed = Feed(*parties, checks, sizing, self._rank, start.epoch, cursor, saved, warn)
        ahead = self._ahead = Ahead(iter(feed), self._workers.stopping.set)
        try:
            while window := ahead.take():
                self._window_served = window
                warn(len(window.start.epoch.job.rows.lengths), window.warnings, window.last)
                yield window
            if self.start is start:
                self.reached, self._finished = Place(start.epoch, finished=True), True
        finally:
            if ahead.close() and ahead is self._ahead:
                self._workers.close()

    def _cursor_at(self, place: Place, shuffle: bool) -> Cursor:
        if place.cursor:
            cursor = Cursor.from_text(place.cursor)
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
            own = len(self._dataset)
        except (TypeError, NotImplementedError):
            own = None
        lengths = _distributed.gather(own, self._group) if self._group else [own]
        parts = [lengths[hosts[0]] for hosts in self._division.hosts]
        return None if None in parts else sum(filter(None, parts))

    def estimate_steps(self, settings: Settings) -> tuple[int, int | None]:
        """Return the steps that this epoch has had, and about how many it will have in all."""
        rows, taken, window = self._length, self._steps_taken, self._window_served
        steps = window.steps_before + window.start.epoch.steps if window else 0
        if self._finished or (window and window.last):
            return taken, max(steps, taken)
        if rows is None:
            return taken, None
        if window:
            return taken, max(math.ceil(steps * rows / window.rows_read), steps + 1)
        first = (read_row(row, "", self._format.for_rows([row])) for row in self.first_rows)
        tokens = rows * statistics.fmean(len(row["input_ids"]) for row in first)
        return taken, math.ceil(tokens / Sizing(settings, None).step)

    def reach(self, position: Position) -> None:
        """Record that all steps before a position in the latest window have been handed out."""
        window = self._window_served
        if window and position.epoch is window.start.epoch:
            self._steps_taken = window.steps_before + position.step
            self._finished = window.last and not position.steps_left
            place = Place(self.epoch, window.cursor, position)
            self.reached = Place(self.epoch, finished=True) if self._finished else place

    def save(self, place: Place) -> dict[str, Any]:
        within = place.within or _UNTOUCHED
        within = state.record(within) if isinstance(within, Position) else within
        own = {"epoch": place.epoch, "finished": place.finished, "cursor": place.cursor}
        return {"format": FORMAT, "version": VERSION, **own, **{k: within[k] for k in _UNTOUCHED}}

    def load(self, saved: Mapping[str, Any]) -> None:
        is_first = isinstance(saved, Mapping) and saved.get("version") == 1
        state.check_form(saved, FORMAT, 1 if is_first else VERSION, _FIELDS)
        if text := saved["cursor"]:
            cursor = Cursor.from_text(text)
            if is_first:
                weights = [source.weight for source in self._workers.stream.sources]
                cursor = migrate(cursor, self._division, weights)
                text = cursor.to_text()
            self._check_same(cursor)
        within = {name: saved[name] for name in _UNTOUCHED}
        place = Place(saved["epoch"], text, within, saved["finished"])
        # The end of one epoch and the start of the next are the same place.
        self._start_at(
            Place(self.epoch) if place.finished and self.epoch == place.epoch + 1 else place
        )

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


def _warn(
    warned: set[str], rank: int, samples: int, texts: dict[str, str], last: bool = False
) -> None:
    """Report what a window of so many samples leaves out, unless an earlier one has done so."""
    for about in sorted(texts.keys() - warned) if rank == 0 else ():
        warned.add(about)
        later = "" if last else "; later windows are not reported"
        warnings.warn(f"in a window of {samples:,} samples: {texts[about]}{later}", stacklevel=5)
