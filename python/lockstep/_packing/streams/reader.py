"""Reads the shards that one process is given."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lockstep._model.sandbox import same_draws
from lockstep._packing.rows import Row
from lockstep._packing.streams.samples import NOTE, Checks, Notes
from lockstep._packing.streams.shards import NO_ROW, Block, Mark, ReadError, Shard, Stream

T = TypeVar("T")
Check = Callable[[Any, str], T]

_PEEKED = 32  # rows of each source
MOST_BYTES = 2**26  # from one shard in one read, in case its rows suddenly grow


class ShardId(NamedTuple):
    """One reading of a shard. ``lap`` counts the earlier ones in the epoch."""

    source: int
    lap: int
    part: int
    number: int


class Reread(NamedTuple):
    """Asks for rows that were read before the state was saved."""

    mark: Mark
    start: int
    stop: int
    checksum: int


@dataclass
class Rows:
    """Some consecutive rows of a shard.

    Attributes:
        payloads: The samples, which stay on the rank that read them.
        draws: The shard's, so far.
    """

    notes: Notes
    payloads: list[Row]
    marks: list[Mark]
    draws: float
    ended: bool


class Stopped(Exception):
    def __str__(self) -> str:
        return "the pass over the stream was abandoned\nhint: leave the loop on all ranks together"


def checksum_of(notes: Notes) -> int:
    return zlib.crc32(notes["checksum"].tobytes())


@dataclass
class _Cursor:
    shard: Shard
    rows: Generator[tuple[Any, float] | Mark, None, None]
    row: int
    draws: float


class Reader:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.stopped: Callable[[], bool] = bool
        self._cursors: dict[ShardId, _Cursor] = {}

    def peek(self, check: Check[Any], alike: bool) -> list[Any]:
        """Return the first few rows of every source, with fixed random numbers if ``alike``."""
        with same_draws() if alike else contextlib.nullcontext():
            firsts = (
                (row for shard in source.shards for row in _peek(shard, check))
                for source in self.stream.sources
            )
            return [row for rows in firsts for row in itertools.islice(rows, _PEEKED)]

    def begin(self, checks: Checks, epoch: int) -> None:
        self._checks, self._epoch = checks, epoch

    def close(self) -> None:
        self._cursors.clear()

    def read(self, requests: Mapping[ShardId, float | Reread | None]) -> dict[ShardId, Rows]:
        """Read each shard up to so many draws, or read it again, or with None close it."""
        replies = {}
        for key, request in requests.items():
            if isinstance(request, Reread):
                replies[key] = self._reread(key, request)
            elif request is not None:
                cursor = self._cursors.get(key) or self._open(key, Mark())
                replies[key] = self._collect(cursor, draws=request)
            if request is None or replies[key].ended:
                self._cursors.pop(key, None)
        return replies

    def _open(self, key: ShardId, mark: Mark) -> _Cursor:
        shard = shard_of(self.stream, key)
        rows = _rows(shard, mark, self._checks.samples, [self._epoch, key.lap, key.number])
        self._cursors[key] = _Cursor(shard, rows, mark.rows, mark.draws)
        return self._cursors[key]

    def _reread(self, key: ShardId, saved: Reread) -> Rows:
        """Seek, and if that gives other rows than before, try a replay."""
        for mark in dict.fromkeys([saved.mark, saved.mark._replace(state=None)]):
            with contextlib.suppress(*[Exception] if mark.state else []):
                cursor = self._open(key, mark)
                marks = self._collect(cursor, rows=saved.start, keep=False).marks
                rows = self._collect(cursor, rows=saved.stop)
                if cursor.row == saved.stop and checksum_of(rows.notes) == saved.checksum:
                    rows.marks[:0] = [mark, *marks[1:]]
                    return rows
        raise ValueError(
            f"{shard_of(self.stream, key).name} does not repeat the rows that it gave before the "
            "state was saved, so what is left of it is unknown\n"
            "hint: read and tokenize as the saved run did, with a seed for whatever is random, "
            "or start without its state"
        )

    def _collect(
        self, cursor: _Cursor, draws: float = np.inf, rows: float = np.inf, keep: bool = True
    ) -> Rows:
        """Read whole groups, until there are so many draws or rows."""
        size, room = self._checks.group_size or 1, MOST_BYTES if rows == np.inf else np.inf
        notes, payloads, marks, group, ended = [], [], [], [], False
        while cursor.row < rows and ((cursor.draws < draws and room > 0) or cursor.row % size):
            if self.stopped():
                raise Stopped
            found = next(cursor.rows, None)
            if ended := found is None:
                break
            if isinstance(found, Mark):
                marks.append(found)
                continue
            samples, cursor.draws = found
            if samples is NO_ROW:
                continue
            group += [(cursor.row, sample) for sample in samples] if keep else []
            cursor.row += 1
            if group and cursor.row % size == 0:
                notes += (noted := self._checks.note(group, cursor.draws))
                room -= sum(note.bytes for note in noted)
                payloads += [sample for _, sample in group]
                group = []
        if ended and cursor.row % size:
            raise ValueError(
                f"{cursor.shard.name} has {cursor.row:,} rows, which do not divide into groups of "
                f"{size}\nhint: correct group_size, or keep each group within one shard"
            )
        return Rows(np.array(notes, NOTE), payloads, marks, cursor.draws, ended)


def shard_of(stream: Stream, key: ShardId) -> Shard:
    """A PyTorch dataset is one shard, which gives other rows in each worker."""
    return stream.sources[key.source].shards[key.number if stream.pytorch is None else 0]


def _peek(shard: Shard, check: Check[Any]) -> Iterator[Any]:
    for block, _, stored in _blocks(shard, Mark(), 0, peeking=True):
        few = list(_checked(shard, block[:_PEEKED], stored, check, []))
        some = any(row is not NO_ROW for row, _ in few)
        rows = few if some else _checked(shard, block, stored, check, [])
        yield from (row for row, _ in rows if row is not NO_ROW)


def _rows(
    shard: Shard, mark: Mark, check: Check[Any], salt: list[int]
) -> Generator[tuple[Any, float] | Mark, None, None]:
    """Yield each block's mark, and then its rows, each with the shard's draws up to it."""
    rows, before = mark.rows, mark.draws
    for block, state, stored in _blocks(shard, mark, salt[0]):
        yield Mark(stored, rows, before, state)
        draws = 0.0
        for row, draws in _checked(shard, block, stored, check, [*salt, stored]):
            rows += row is not NO_ROW
            yield row, before + draws
        before += round(draws)


def _blocks(
    shard: Shard, mark: Mark, epoch: int, peeking: bool = False
) -> Iterator[tuple[Block, str | None, int]]:
    """Yield each block, its state, and the number of its first stored row."""
    stored = mark.stored
    try:
        for block, state in shard.store.blocks(shard.block_size, mark, epoch, peeking):
            yield block, state, stored
            stored += len(block)
    except ReadError as error:
        raise _failure(f"row {stored + error.rows} of {shard.name}", error.__cause__) from error
    except Exception as error:
        raise _failure(f"{shard.name}, at row {stored} or after it", error) from error


def _checked(
    shard: Shard, block: Block, stored: int, check: Check[T], salt: list[int]
) -> Iterator[tuple[T, float]]:
    """Yield a block's checked rows. If that fails, find the stored row at fault by bisection."""

    def attempt(start: int, stop: int) -> Iterator[tuple[T, float]]:
        place = f"row {stored + start} of {shard.name}"
        if stop - start > 1:
            place = f"one of rows {stored + start} to {stored + stop - 1} of {shard.name}"
        rows = shard.functions.apply(block[start:stop], salt)
        while True:
            try:
                row, draws = next(rows)
            except StopIteration:
                return
            except Exception as error:
                raise _failure(place, error) from error
            yield row if row is NO_ROW else check(row, place), draws

    def narrow(start: int, stop: int) -> None:
        middle = (start + stop) // 2
        for half in [(start, middle), (middle, stop)] if middle > start else []:
            try:
                list(attempt(*half))
            except Exception:
                narrow(*half)
                raise

    try:
        yield from attempt(0, len(block))
    except Exception:
        narrow(0, len(block))
        raise


def _failure(place: str, error: BaseException | None) -> RuntimeError:
    return RuntimeError(f"the stream failed in {place}: {type(error).__name__}: {error}")
