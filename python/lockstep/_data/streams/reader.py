"""Reads the shards that one process is given."""

import contextlib
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from lockstep._data.rows.read import Row
from lockstep._data.streams.samples import NOTE, Checks, Notes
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


@dataclass
class _Cursor:
    shard: Shard
    rows: Generator[tuple[Any, float] | Mark, None, None]
    row: int
    draws: float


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
        rows = _rows(shard, blocks, mark, self._checks.samples, salt)
        self._cursors[key] = _Cursor(shard, rows, mark.rows, mark.draws)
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
            "\nhint: the stream's functions have state, which was rebuilt from the start of the "
            "epoch; if their state is only a cache, pass stateful=False"
        )
        raise ValueError(
            f"{shard_of(self.stream, key).name} does not repeat the rows that it gave before the "
            "state was saved, so what is left of it is unknown\n"
            "hint: read and tokenize as the saved run did, with a seed for whatever is random, "
            f"or start without its state{of_state if self._stateful else ''}"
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


def _drain(blocks: list[_Block]) -> Iterator[_Block]:
    """Yield the blocks of a list, and let go of each."""
    blocks.reverse()
    while blocks:
        yield blocks.pop()


def _rows(
    shard: Shard, blocks: Iterator[_Block], mark: Mark, check: Check[Any], salt: list[int]
) -> Generator[tuple[Any, float] | Mark, None, None]:
    """Yield each block's mark, and then its rows, each with the shard's draws up to it."""
    rows, before = mark.rows, mark.draws
    for block in blocks:
        yield Mark(block.stored, rows, before, block.state)
        draws = 0.0
        for row, draws in _checked(shard, block, check, [*salt, block.stored]):
            rows += row is not NO_ROW
            yield row, before + draws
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
    """Yield a block's checked rows. If that fails, find the stored row at fault by bisection."""

    def attempt(
        start: int, stop: int, rows: Iterator[tuple[Any, float]] | None = None
    ) -> Iterator[tuple[T, float]]:
        place = f"row {block.stored + start} of {shard.name}"
        if stop - start > 1:
            place = (
                f"one of rows {block.stored + start} to {block.stored + stop - 1} of {shard.name}"
            )
        rows = rows or shard.functions.apply(block.rows[start:stop], salt)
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
        yield from attempt(0, len(block.rows), block.output)
    except Exception:
        narrow(0, len(block.rows))
        raise


def _failure(place: str, error: BaseException | None) -> RuntimeError:
    return RuntimeError(f"the stream failed in {place}: {type(error).__name__}: {error}")
