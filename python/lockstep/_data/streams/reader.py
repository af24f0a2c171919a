"""Reads the shards that one process is given."""

import contextlib
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from lockstep._data.arrays import Ints
from lockstep._data.rows.row import Row
from lockstep._data.streams.samples import Checks, Notes, bytes_in
from lockstep._data.streams.shards import (
    NO_ROW,
    Block,
    Iterated,
    Mark,
    ReadError,
    Shard,
    Stream,
    copy_row,
    replay,
)
from lockstep._data.streams.usercode import UserCode
from lockstep._errors import InputError

T = TypeVar("T")
Check = Callable[[Any, str], T]

_PEEKED = 32  # rows of each source
_ROWS_AT_ONCE = 256  # that are checked together. Checking more at once is hardly any faster.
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


# A number of draws to read up to, rows to read again, "replay" to run the user's functions on the
# rest of the shard for the sake of their state, or None to close the shard.
Request = float | Reread | Literal["replay"] | None


class Peeked(NamedTuple):
    """The start of a source.

    Attributes:
        rows: The first ones that have tokens.
        shards: How many were opened to find them.
        state: The variables in which the user's functions kept state meanwhile.
    """

    rows: list[Any]
    shards: int
    state: set[str]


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


class _Block(NamedTuple):
    """A block of a shard.

    Attributes:
        stored: The number of its first stored row.
        output: What the user's functions make of it, if a peek has already started them.
    """

    rows: Block
    state: str | None
    stored: int
    output: Iterator[tuple[Any, float]] | None = None


@dataclass
class _Cursor:
    """A shard that is being read.

    Attributes:
        items: Each block with its mark, followed by the block's rows with their draws.
        block: The block that the latest rows came from.
    """

    shard: Shard
    salt: list[int]
    items: Generator[tuple[Any, float] | tuple[Mark, _Block], None, None]
    row: int
    draws: float
    block: _Block | None = None


class _Collected:
    """The rows of one read. They are checked in bulk, but never with rows of another block."""

    def __init__(self, cursor: _Cursor, checks: Checks) -> None:
        self._cursor, self._checks, self._first_row = cursor, checks, cursor.row
        self._unchecked: list[Any] = []
        self._samples: list[Row] = []
        self._rows: list[Ints] = [np.zeros(0, np.int64)]
        self._draws: list[float] = []
        self._sizes: list[int] = []
        self._at_once = 1  # The first rows are checked in small numbers, since they may be huge.
        self.bytes = 0

    def add(self, row: Any, draws: float) -> None:
        self._unchecked.append(row)
        self._draws.append(draws)
        if len(self._unchecked) >= self._at_once:
            self.check()

    def check(self) -> None:
        shard, block = self._cursor.shard, self._cursor.block
        if not (self._unchecked and block):
            return
        try:
            samples, rows = self._checks.samples(
                self._unchecked, _place(shard, block, 0, len(block.rows))
            )
        except Exception:
            salt = [*self._cursor.salt, block.stored]
            _find_fault(shard, block, lambda row, place: self._checks.samples([row], place), salt)
            raise
        sizes = list(map(bytes_in, samples))
        self._samples += samples
        self._sizes += sizes
        self._rows.append(rows + self._first_row + len(self._draws) - len(self._unchecked))
        self._unchecked, self.bytes = [], self.bytes + sum(sizes)
        self._at_once = min(4 * self._at_once, _ROWS_AT_ONCE)

    def finish(self) -> tuple[Notes, list[Row]]:
        self.check()
        rows = np.concatenate(self._rows)
        return self._checks.notes(self._samples, rows, self._draws, self._sizes), self._samples


class Reader:
    """Reads shards, going on from where it has peeked.

    Args:
        watches: Whether to look for state in the user's functions.
    """

    def __init__(self, stream: Stream, watches: bool) -> None:
        self.stream = stream
        self.stopped: Callable[[], bool] = bool
        self._cursors: dict[ShardId, _Cursor] = {}
        self._peeked: dict[int, Iterator[_Block]] = {}  # by the id of the shard
        self._watches = watches
        self._code = stream.code if watches else UserCode()

    def peek(self, check: Check[Any], source: int) -> Peeked:
        """Return a source's first rows, and keep them for the next pass.

        Args:
            check: Returns a row as it is, or None if it has no tokens.
        """
        code = self.stream.sources[source].code if self._watches else UserCode()
        before = code.snapshot()
        rows: list[Any] = []
        opened = 0
        is_first = True

        def check_and_watch(row: Any, place: str) -> Any:
            """Note what the functions cached for the first row, in case later rows change it."""
            nonlocal before, is_first
            if is_first:
                before, is_first = before.with_results_of(code.snapshot()), False
            return check(row, place)

        for shard in self.stream.sources[source].shards:
            rows += self._peek_at(shard, opened, check_and_watch, _PEEKED - len(rows))
            opened += 1
            if len(rows) == _PEEKED:
                break
        return Peeked(rows, opened, before.iterators | before.differences(code.snapshot()))

    def _peek_at(self, shard: Shard, number: int, check: Check[Any], count: int) -> list[Any]:
        rows: list[Any] = []
        kept, blocks = [], _blocks(shard, Mark(), 0)
        for block in blocks:
            salt = [0, 0, number, block.stored]
            # The functions may change the stored rows, which a later epoch may shuffle anew.
            given = copy_row(block.rows) if shard.functions.shuffles else block.rows
            seen, output = itertools.tee(shard.functions.apply(given, salt))
            checked = _checked(shard, block._replace(output=seen), check, salt)
            usable = (row for row, _ in checked if row is not NO_ROW and row is not None)
            rows += (found := list(itertools.islice(usable, count - len(rows))))
            # A filter may drop any number of whole blocks, which must not fill the memory.
            kept.append(block._replace(rows=block.rows if found else [], output=output))
            if len(rows) == count:
                break
        self._peeked[id(shard)] = itertools.chain(_drain(kept), blocks)
        return rows

    def begin(self, checks: Checks, epoch: int, stateful: bool) -> None:
        self._checks, self._epoch, self._stateful = checks, epoch, stateful
        self._at_start = None if stateful else self._code.snapshot()

    def changed(self) -> set[str]:
        """Return the variables that the user's functions were not expected to change, but have."""
        if self._at_start is None:
            return set()
        now = self._code.snapshot()
        self._at_start = self._at_start.with_results_of(now)
        return self._at_start.differences(now)

    def close(self) -> None:
        self._cursors.clear()
        self._peeked.clear()

    def read(self, requests: Mapping[ShardId, Request]) -> dict[ShardId, Rows]:
        replies = {}
        for key, request in requests.items():
            if isinstance(request, Reread):
                replies[key] = self._reread(key, request)
            elif request is not None:
                cursor = self._cursors.get(key) or self._open(key, Mark())
                if isinstance(request, str):
                    replies[key] = self._collect(cursor, keep=False)
                else:
                    replies[key] = self._collect(cursor, draws=request)
            if request is None or replies[key].ended:
                self._cursors.pop(key, None)
        return replies

    def _open(self, key: ShardId, mark: Mark) -> _Cursor:
        shard, salt = shard_of(self.stream, key), [self._epoch, key.lap, key.number]
        blocks = self._after_peek(shard, key, mark) or _blocks(shard, mark, self._epoch)
        items = _items(shard, blocks, mark, salt)
        self._cursors[key] = _Cursor(shard, salt, items, mark.rows, mark.draws)
        return self._cursors[key]

    def _after_peek(self, shard: Shard, key: ShardId, mark: Mark) -> Iterator[_Block] | None:
        """Return the blocks from a mark on, if the peek has opened the shard and can reach it."""
        blocks = self._peeked.pop(id(shard), None)
        other_rows = self._epoch and hasattr(self.stream.pytorch, "set_epoch")
        if blocks is None or other_rows or mark.state or mark.stored % shard.block_size:
            return None
        if count := mark.stored // shard.block_size:
            skipped = itertools.islice(blocks, count)
            if isinstance(shard.store, Iterated):
                replay(skipped, shard.name, count, "block")
            else:
                deque(skipped, maxlen=0)
        if shard.functions.shuffles and (self._epoch or key.lap) and not self._stateful:
            return (block._replace(output=None) if len(block.rows) else block for block in blocks)
        return blocks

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
        of_state = (
            "; the stream's functions have state, which was rebuilt from the start of the epoch, "
            "so if their state is only a cache, pass stateful=False"
        )
        raise InputError(
            f"{shard_of(self.stream, key).name} does not repeat the rows that it gave before the "
            "state was saved, so what is left of it is unknown",
            "read and tokenize as the saved run did, with a seed for whatever is random, or start "
            f"without its state{of_state if self._stateful else ''}",
            ["stateful"] if self._stateful else [],
        )

    def _collect(
        self, cursor: _Cursor, draws: float = np.inf, rows: float = np.inf, keep: bool = True
    ) -> Rows:
        """Read whole groups, until there are so many draws or rows."""
        size = self._checks.settings.group_size or 1
        most_bytes = MOST_BYTES if rows == np.inf else np.inf
        collected, marks, ended = _Collected(cursor, self._checks), [], False
        while cursor.row < rows and (
            (cursor.draws < draws and collected.bytes < most_bytes) or cursor.row % size
        ):
            if self.stopped():
                raise Stopped
            item = next(cursor.items, None)
            if ended := item is None:
                break
            if isinstance(item[1], _Block):
                collected.check()
                marks.append(item[0])
                cursor.block = item[1]
                continue
            row, cursor.draws = item
            if row is not NO_ROW:
                cursor.row += 1
                if keep:
                    collected.add(row, cursor.draws)
        if ended and cursor.row % size:
            raise ValueError(
                f"{cursor.shard.name} has {cursor.row:,} rows, which do not divide into groups of "
                f"{size}\nhint: correct group_size, or keep each group within one shard"
            )
        return Rows(*collected.finish(), marks, cursor.draws, ended)


def shard_of(stream: Stream, key: ShardId) -> Shard:
    """A PyTorch dataset is one shard, which gives other rows in each worker."""
    return stream.sources[key.source].shards[key.number if stream.pytorch is None else 0]


def _drain(blocks: list[_Block]) -> Iterator[_Block]:
    """Yield the blocks of a list, and let go of each."""
    blocks.reverse()
    while blocks:
        yield blocks.pop()


def _items(
    shard: Shard, blocks: Iterator[_Block], mark: Mark, salt: list[int]
) -> Generator[tuple[Any, float] | tuple[Mark, _Block], None, None]:
    """Yield each block with its mark, and then its rows, each with the shard's draws up to it."""
    rows, before = mark.rows, mark.draws
    for block in blocks:
        yield Mark(block.stored, rows, before, block.state), block
        draws, own_salt = 0.0, [*salt, block.stored]
        try:
            for row, draws in block.output or shard.functions.apply(block.rows, own_salt):
                rows += row is not NO_ROW
                yield row, before + draws
        except Exception as error:
            _find_fault(shard, block, lambda row, _: row, own_salt)
            raise _failure(_place(shard, block, 0, len(block.rows)), error) from error
        before += round(draws)


def _blocks(shard: Shard, mark: Mark, epoch: int) -> Iterator[_Block]:
    stored = mark.stored
    try:
        for rows, state in shard.store.blocks(shard.block_size, mark, epoch):
            yield _Block(rows, state, stored)
            stored += len(rows)
    except ReadError as error:
        raise _failure(f"row {stored + error.rows} of {shard.name}", error.__cause__) from error
    except Exception as error:
        raise _failure(f"{shard.name}, at row {stored} or after it", error) from error


def _checked(
    shard: Shard, block: _Block, check: Check[T], salt: list[int]
) -> Iterator[tuple[T, float]]:
    """Yield a block's rows, checking one at a time."""
    try:
        yield from _attempt(shard, block, check, salt, slice(0, len(block.rows)))
    except Exception:
        _find_fault(shard, block, check, salt)
        raise


def _find_fault(
    shard: Shard, block: _Block, check: Check[Any], salt: list[int], start: int = 0, stop: int = 0
) -> None:
    """Bisect a block that has failed, and raise the error of as few stored rows as will fail.

    A function of the user's may turn many stored rows into one, so a row's index says nothing.
    """
    block, stop = block._replace(output=None), stop or len(block.rows)
    middle = (start + stop) // 2
    for half in [slice(start, middle), slice(middle, stop)] if middle > start else []:
        try:
            deque(_attempt(shard, block, check, salt, half), maxlen=0)
        except Exception:
            _find_fault(shard, block, check, salt, half.start, half.stop)
            raise


def _attempt(
    shard: Shard, block: _Block, check: Check[T], salt: list[int], stored: slice
) -> Iterator[tuple[T, float]]:
    """Put some of a block's stored rows through the user's functions, and check the results."""
    place = _place(shard, block, stored.start, stored.stop)
    rows = block.output or shard.functions.apply(block.rows[stored], salt)
    while True:
        try:
            row, draws = next(rows)
        except StopIteration:
            return
        except Exception as error:
            raise _failure(place, error) from error
        yield row if row is NO_ROW else check(row, place), draws


def _place(shard: Shard, block: _Block, start: int, stop: int) -> str:
    """Name some of a block's stored rows."""
    first, last = block.stored + start, block.stored + stop - 1
    rows = f"one of rows {first} to {last}" if last > first else f"row {first}"
    return f"{rows} of {shard.name}"


def _failure(place: str, error: BaseException | None) -> RuntimeError:
    return RuntimeError(f"the stream failed in {place}: {type(error).__name__}: {error}")
