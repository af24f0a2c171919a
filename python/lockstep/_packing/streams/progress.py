"""The one owner of the position in a stream."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lockstep import _ranks
from lockstep._model.info import ModelInfo
from lockstep._packing import state
from lockstep._packing.arguments import as_limit
from lockstep._packing.format import Format, format_for
from lockstep._packing.mistakes import Vocabulary
from lockstep._packing.plan import Settings
from lockstep._packing.rows import read_row
from lockstep._packing.state import Position
from lockstep._packing.streams.ahead import Ahead
from lockstep._packing.streams.channel import Channel
from lockstep._packing.streams.cursor import Cursor
from lockstep._packing.streams.division import divide, open_stream
from lockstep._packing.streams.feed import Feed, Window
from lockstep._packing.streams.samples import Checks, glance
from lockstep._packing.streams.window import Sizing
from lockstep._packing.streams.workers import Options, Workers
from lockstep._packing.stretches import WHOLE

FORMAT, VERSION = "lockstep.stream", 1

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
class Wishes:
    """The loader's arguments that say how to read a stream."""

    window: int | None
    divided: bool | None
    group_size: int | None
    check_isolation: bool
    options: Options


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
        wishes: Wishes,
    ) -> None:
        window, divided, group_size, checks, options = vars(wishes).values()
        ranks, self._rank, group = _ranks.find_ranks(*map(planning.get, _RANKS))
        group = _ranks.reachable(group, ranks)
        self._vocabulary = Vocabulary.of(models) if checks else None
        self._format = format_for(models, [], ignored)
        self._own = {
            "too_long": str(planning.get("too_long", "error")),
            "drop_last": bool(planning.get("drop_last")),
        }
        with _ranks.agreement(group) as facts:
            self._window = as_limit("window", window)
            self._group_size = as_limit("group_size", group_size)
            stream = open_stream(dataset, 0 if divided else ranks, alone=ranks > 1 and not group)
            facts.update(self._own, window=window, group_size=group_size, divided=divided)
            facts.update(num_workers=options.num_workers)
        self._channel = Channel(group)
        self._workers = Workers(stream, options, planning.get("seed", 0), self._rank)
        check = partial(glance, self._format, self._vocabulary)
        self._division = divide(self._workers, self._channel, ranks, divided, check)
        self.first_rows = self._division.first_rows
        self._ahead: Ahead[Window] | None = None
        self._window_served: Window | None = None
        self._start_at(Place(0))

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
        saved = (Cursor.from_text(start.cursor), self.save(start)) if start.cursor else None
        sizing = Sizing(settings, self._window)
        parties = self._workers, self._channel, self._division
        feed = Feed(*parties, checks, sizing, self._rank, start.epoch, saved)
        ahead = self._ahead = Ahead(iter(feed), self._workers.stopping.set)
        warned: set[str] = set()
        try:
            while window := ahead.take():
                self._window_served = window
                self._warn(window, warned)
                yield window
            if self.start is start:
                self.reached, self._finished = Place(start.epoch, finished=True), True
        finally:
            if ahead.close() and ahead is self._ahead:
                self._workers.close()

    def _warn(self, window: Window, warned: set[str]) -> None:
        samples = len(window.start.epoch.job.rows.lengths)
        for about in sorted(window.warnings.keys() - warned) if self._rank == 0 else ():
            later = "" if window.last else "; later windows are not reported"
            text = f"in a window of {samples:,} samples: {window.warnings[about]}{later}"
            warnings.warn(text, stacklevel=5)
            warned.add(about)

    def reach(self, position: Position) -> None:
        """Record that all steps before a position in the latest window have been handed out."""
        window = self._window_served
        if window and position.epoch is window.start.epoch:
            self._finished = window.last and not position.steps_left
            place = Place(self.epoch, window.cursor, position)
            self.reached = Place(self.epoch, finished=True) if self._finished else place

    def save(self, place: Place) -> dict[str, Any]:
        within = place.within or _UNTOUCHED
        within = state.record(within) if isinstance(within, Position) else within
        own = {"epoch": place.epoch, "finished": place.finished, "cursor": place.cursor}
        return {"format": FORMAT, "version": VERSION, **own, **{k: within[k] for k in _UNTOUCHED}}

    def load(self, saved: Mapping[str, Any]) -> None:
        state.check_form(saved, FORMAT, VERSION, _FIELDS)
        if saved["cursor"]:
            self._check_same(Cursor.from_text(saved["cursor"]))
        within = {name: saved[name] for name in _UNTOUCHED}
        place = Place(saved["epoch"], saved["cursor"], within, saved["finished"])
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
