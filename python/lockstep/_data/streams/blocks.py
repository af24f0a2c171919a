"""Reads a shard's blocks and runs the user's functions on them, naming the row of any error."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from lockstep._data.streams.row_store import ReadError
from lockstep._data.streams.shards import NO_ROW, Block, BlockStart, Shard

T = TypeVar("T")
# Takes a row and the words that name its place, and raises if the row is bad.
RowCheck = Callable[[Any, str], T]


class ShardBlock(NamedTuple):
    """A block, and where it lies in its shard.

    Attributes:
        rows: The stored rows.
        state: As in ``BlockStart``.
        first_row: The number of the first stored row in the shard.
        output: What the user's functions make of the rows, if a peek has already started them.
    """

    rows: Block
    state: str | None
    first_row: int
    output: Iterator[tuple[Any, float]] | None = None


def read_blocks(shard: Shard, start: BlockStart, epoch: int) -> Iterator[ShardBlock]:
    """Yield a shard's blocks from a position on."""
    row = start.stored_rows
    try:
        for rows, state in shard.store.blocks(shard.block_size, start, epoch):
            yield ShardBlock(rows, state, row)
            row += len(rows)
    except ReadError as error:
        raise failure_in(f"row {row + error.rows} of {shard.name}", error.__cause__) from error
    except Exception as error:
        raise failure_in(f"{shard.name}, at row {row} or after it", error) from error


def run_block(
    shard: Shard, block: ShardBlock, check: RowCheck[T], salt: list[int]
) -> Iterator[tuple[T, float]]:
    """Yield the result of a check on each row that is made of a block, with the draws up to it."""
    try:
        yield from _run_part(shard, block, check, salt, slice(0, len(block.rows)))
    except Exception:
        raise_for_row_at_fault(shard, block, check, salt)
        raise


def raise_for_row_at_fault(
    shard: Shard, block: ShardBlock, check: RowCheck[Any], salt: list[int]
) -> None:
    """Bisect a block that has failed, and raise the error of as few stored rows as will fail.

    A filter, a shuffle or a batched map hides which stored row a row was made of, so parts of the
    block have to be run again. If neither half of the block fails, this function returns.
    """
    block = block._replace(output=None)

    def bisect(start: int, stop: int) -> None:
        middle = (start + stop) // 2
        for half in [slice(start, middle), slice(middle, stop)] if middle > start else []:
            try:
                deque(_run_part(shard, block, check, salt, half), maxlen=0)
            except Exception:
                bisect(half.start, half.stop)
                raise

    bisect(0, len(block.rows))


def _run_part(
    shard: Shard, block: ShardBlock, check: RowCheck[T], salt: list[int], part: slice
) -> Iterator[tuple[T, float]]:
    """Put some of a block's stored rows through the user's functions, and check the results."""
    place = name_rows(shard, block, part)
    output = block.output or shard.functions.apply(block.rows[part], salt)
    while True:
        try:
            row, draws = next(output)
        except StopIteration:
            return
        except Exception as error:
            raise failure_in(place, error) from error
        yield row if row is NO_ROW else check(row, place), draws


def name_rows(shard: Shard, block: ShardBlock, part: slice = slice(None)) -> str:
    """Return what an error calls a block's stored rows, or a part of them."""
    start, stop, _ = part.indices(len(block.rows))
    first, last = block.first_row + start, block.first_row + stop - 1
    rows = f"one of rows {first} to {last}" if last > first else f"row {first}"
    return f"{rows} of {shard.name}"


def failure_in(place: str, error: BaseException | None) -> RuntimeError:
    """Return the error for a failure of the stream's own code."""
    return RuntimeError(f"the stream failed in {place}: {type(error).__name__}: {error}")
