"""Reads on in one shard, and checks its rows in bulk."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lockstep._data.arrays import Ints
from lockstep._data.rows.row import Row
from lockstep._data.streams.blocks import ShardBlock, failure_in, name_rows, raise_for_row_at_fault
from lockstep._data.streams.messages import MAX_READ_BYTES, ReadResult
from lockstep._data.streams.samples import Checks, SampleInfos, bytes_in
from lockstep._data.streams.shards import NO_ROW, BlockStart, Shard
from lockstep._errors import InputError

_MAX_ROWS_PER_CHECK = 256  # checking more rows at once is hardly any faster


class PassAbandoned(Exception):
    """The rank has left its loop over the stream, so a read that was in progress has stopped."""

    def __str__(self) -> str:
        return "the pass over the stream was abandoned\nhint: leave the loop on all ranks together"


class OpenShard:
    """A position in a shard, from which rows can be read.

    Args:
        shard: The shard.
        blocks: The shard's blocks from ``start`` on.
        start: The position to start at.
        salt: Numbers that are added to the seed of any shuffle, together with the block's position.
        checks: Turns rows into samples.
        is_abandoned: Says whether to stop reading and raise ``PassAbandoned``.

    Attributes:
        row: The number of the next row among the rows that the shard yields.
    """

    def __init__(
        self,
        shard: Shard,
        blocks: Iterator[ShardBlock],
        start: BlockStart,
        salt: list[int],
        checks: Checks,
        is_abandoned: Callable[[], bool],
    ) -> None:
        self._shard, self._salt = shard, salt
        self._checks, self._is_abandoned = checks, is_abandoned
        self._items = _blocks_and_rows(shard, blocks, start, salt)
        self._block: ShardBlock | None = None  # which the latest rows were made of
        self._draws: float = start.draws
        self.row = start.rows

    def read(
        self, to_draw: float = math.inf, to_row: float = math.inf, keep: bool = True
    ) -> ReadResult:
        """Read whole groups of rows, up to a number of draws or of rows, or to the end.

        Args:
            to_draw: Stop when so many draws have been taken from the shard in all.
            to_row: Stop before the row with this number.
            keep: Whether to check and return the rows. Otherwise they are only passed over.
        """
        group_size = self._checks.settings.group_size or 1
        max_bytes = MAX_READ_BYTES if to_row == math.inf else math.inf
        collected = _CollectedRows(self.row, self._checks, self._samples_of)
        block_starts, ended = [], False
        while self.row < to_row and (
            (self._draws < to_draw and collected.bytes < max_bytes) or self.row % group_size
        ):
            if self._is_abandoned():
                raise PassAbandoned
            item = next(self._items, None)
            if ended := item is None:
                break
            if isinstance(item[1], ShardBlock):
                collected.check()  # an error is searched for within one block
                block_starts.append(item[0])
                self._block = item[1]
                continue
            row, self._draws = item
            if row is not NO_ROW:
                self.row += 1
                if keep:
                    collected.add(row, self._draws)
        if ended and self.row % group_size:
            raise InputError(
                f"{self._shard.name} has {self.row:,} rows, which do not divide into groups of "
                f"{group_size}",
                "correct group_size, or keep each group within one shard",
                ["group_size"],
            )
        return ReadResult(*collected.finish(), block_starts, self._draws, ended)

    def _samples_of(self, rows: list[Any]) -> tuple[list[Row], Ints]:
        """Do as ``Checks.samples`` for rows of the current block, naming any bad stored row."""
        shard, block, checks = self._shard, self._block, self._checks
        assert block
        try:
            return checks.samples(rows, name_rows(shard, block))
        except Exception:
            salt = [*self._salt, block.first_row]
            raise_for_row_at_fault(shard, block, lambda row, at: checks.samples([row], at), salt)
            raise


class _CollectedRows:
    """The rows of one read.

    Attributes:
        bytes: The memory that the rows which have been checked so far take.
    """

    def __init__(
        self,
        first_row: int,
        checks: Checks,
        samples_of: Callable[[list[Any]], tuple[list[Row], Ints]],
    ) -> None:
        self._next_row, self._checks, self._samples_of = first_row, checks, samples_of
        self._unchecked: list[Any] = []
        self._rows_per_check = 1  # the first rows are checked in small numbers, as they may be huge
        self._draws: list[float] = []  # for each row
        self._samples: list[Row] = []
        self._row_numbers: list[Ints] = [np.zeros(0, np.int64)]  # for each sample, in pieces
        self._sizes: list[int] = []  # for each sample
        self.bytes = 0

    def add(self, row: Any, draws: float) -> None:
        self._unchecked.append(row)
        self._draws.append(draws)
        if len(self._unchecked) >= self._rows_per_check:
            self.check()

    def check(self) -> None:
        """Check the rows that have been added since the last call."""
        if not self._unchecked:
            return
        samples, rows = self._samples_of(self._unchecked)
        sizes = list(map(bytes_in, samples))
        self._samples += samples
        self._sizes += sizes
        self._row_numbers.append(self._next_row + rows)
        self._next_row += len(self._unchecked)
        self._unchecked, self.bytes = [], self.bytes + sum(sizes)
        self._rows_per_check = min(4 * self._rows_per_check, _MAX_ROWS_PER_CHECK)

    def finish(self) -> tuple[SampleInfos, list[Row]]:
        """Return the infos of all samples, and the samples."""
        self.check()
        rows = np.concatenate(self._row_numbers)
        return self._checks.infos(self._samples, rows, self._draws, self._sizes), self._samples


def _blocks_and_rows(
    shard: Shard, blocks: Iterator[ShardBlock], start: BlockStart, salt: list[int]
) -> Iterator[tuple[BlockStart, ShardBlock] | tuple[Any, float]]:
    """Yield each block with its start, and then each of its rows with the draws up to that row."""
    rows, draws_before = start.rows, start.draws
    for block in blocks:
        yield BlockStart(block.first_row, rows, draws_before, block.state), block
        draws, block_salt = 0.0, [*salt, block.first_row]
        try:  # ``run_block`` would do the same, but takes longer for each row
            for row, draws in block.output or shard.functions.apply(block.rows, block_salt):
                rows += row is not NO_ROW
                yield row, draws_before + draws
        except Exception as error:
            raise_for_row_at_fault(shard, block, lambda row, _: row, block_salt)
            raise failure_in(name_rows(shard, block), error) from error
        draws_before += round(draws)
