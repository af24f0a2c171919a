"""Runs the blockwise steps of a Hugging Face stream on one block of stored rows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lockstep._data.rows.read import UNDERSTOOD
from lockstep._data.streams.huggingface import tables
from lockstep._data.streams.row_store import copy_row
from lockstep._data.streams.shards import NO_ROW, Block, Functions
from lockstep._upstream.datasets import steps
from lockstep._upstream.datasets.execution import Chain
from lockstep._upstream.datasets.steps import Description, Step

# Setting up the steps for a block takes about a millisecond, so a block should have many rows.
MIN_BLOCK_ROWS = 1000

# The loader turns these columns into arrays in any case, so a ``collate_fn`` cannot tell whether
# they were lists before.
_ALWAYS_ARRAYS = {"input_ids", "labels", "attention_mask", "position_ids"}


@dataclass(frozen=True)
class StepFunctions(Functions):
    """The steps that run on each block of one shard.

    Attributes:
        description: The user's stream, whose features and format the rows get.
        before_count: The first steps. Each row that the last of them yields counts as a draw.
        after_count: The remaining steps, which come after a mixture and may add or drop rows.
        is_sequential: Whether the shard is a sequence of steps that cannot be divided. The steps
            here always read such a shard row by row, even if a block of it is a table.
    """

    description: Description
    before_count: list[Step]
    after_count: list[Step]
    is_sequential: bool

    @property
    def _steps(self) -> list[Step]:
        return self.before_count + self.after_count

    @property
    def shuffles(self) -> bool:
        return any(isinstance(step, steps.Shuffle) for step in self._steps)

    @property
    def only_rearranges(self) -> bool:
        """Whether the steps only shuffle rows and choose columns, and call no user's function."""
        return self.description.has_plain_features and all(map(tables.only_rearranges, self._steps))

    def block_size(self, open_shards: int) -> int:
        """Return how many stored rows a block has.

        A block holds whole batches of any batched function. One block from each open shard is
        enough to fill any shuffle buffer.
        """
        maps = [step for step in self._steps if isinstance(step, steps.Map)]
        batch_size = max((step.batch_size or 1 for step in maps), default=1)
        shuffles = [step for step in self._steps if isinstance(step, steps.Shuffle)]
        rows = max([MIN_BLOCK_ROWS, *(step.buffer_size / open_shards for step in shuffles)])
        return math.ceil(rows / batch_size) * batch_size

    def apply(self, block: Block, salt: Sequence[int]) -> Iterator[tuple[Any, float]]:
        is_table = isinstance(block, pa.Table)
        rows = self._rearrange(block, salt) if is_table and self.only_rearranges else None
        if rows is not None:
            yield from zip(rows, itertools.count(1))
            return

        if is_table and not self.is_sequential:
            chain = Chain.of_tables([block])
        else:
            chain = Chain.of_rows(block.to_pylist if isinstance(block, pa.Table) else lambda: block)
        chain = chain.then(self.before_count, salt)
        if self.after_count:
            yield from self._finish_and_count(chain, salt)
        else:
            yield from zip(self._finish(chain), itertools.count(1))

    def _rearrange(self, table: pa.Table, salt: Sequence[int]) -> list[Any] | None:
        """Return a table's rows without running the steps on them, or None if it needs a cast."""
        table = tables.final_columns(table, self._steps, self.description.dataset.features)
        if table is None:
            return None
        has_map = any(isinstance(step, steps.Map) for step in self._steps)
        rows = tables.to_rows(
            table, _ALWAYS_ARRAYS if has_map or self.is_sequential else UNDERSTOOD
        )
        if not self.shuffles:
            return rows
        order = tables.shuffled_order(len(rows), self._steps, salt, not self.is_sequential)
        return [rows[index] for index in order]

    def _finish(self, chain: Chain) -> Iterator[Any]:
        """Yield rows with the features and the format of the user's stream."""
        if not (chain.has_tables and self.description.has_plain_features):
            return map(copy_row, chain.final_rows(self.description))
        finished = chain.final_tables(self.description, MIN_BLOCK_ROWS)
        return (row for table in finished for row in tables.to_rows(table, UNDERSTOOD))

    def _finish_and_count(self, chain: Chain, salt: Sequence[int]) -> Iterator[tuple[Any, float]]:
        """Run the remaining steps, and yield each row with the draws that were used up to it."""
        draws = assigned = 0

        def counted_rows() -> Iterator[Any]:
            nonlocal draws
            for row in chain.rows():
                draws += 1
                yield row

        rows = self._finish(Chain.of_rows(counted_rows).then(self.after_count, salt))
        # A batched function yields several rows at once. They share the draws of their batch.
        for drawn, group in itertools.groupby(rows, lambda _: draws):
            batch = list(group)
            for number, row in enumerate(batch, 1):
                yield row, assigned + (drawn - assigned) * number / len(batch)
            assigned = drawn
        yield NO_ROW, draws
