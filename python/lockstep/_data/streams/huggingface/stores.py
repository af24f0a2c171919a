"""Reads the stored rows of a Hugging Face shard in blocks."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from lockstep._data.streams.row_store import RowStore, state_as_json
from lockstep._data.streams.shards import Block, BlockStart
from lockstep._upstream.datasets import execution, steps
from lockstep._upstream.datasets.steps import Description, Read, Step

_TABLE_STATE = "tables"  # the only key of a state that was saved between two tables


@dataclass(frozen=True)
class TableStore:
    """A shard that arrives as Arrow tables, as Parquet, JSON Lines and Arrow files do.

    To seek, the store decodes the tables before the position, but does not turn them into rows.
    """

    step: Read
    index: int

    def blocks(self, size: int, start: BlockStart, epoch: int) -> Iterator[tuple[Block, None]]:
        to_skip = start.stored_rows
        pieces: list[pa.Table] = []
        room = size
        for table in execution.read_shard(self.step, self.index):
            table, to_skip = table[to_skip:], max(to_skip - len(table), 0)
            while len(table):
                pieces.append(table[:room])
                table, room = table[room:], room - len(pieces[-1])
                if not room:
                    yield pa.concat_tables(pieces, promote_options="permissive"), None
                    pieces, room = [], size
        if pieces:
            yield pa.concat_tables(pieces, promote_options="permissive"), None


class GeneratorStore(RowStore):
    """A shard whose rows a generator yields one by one."""

    def __init__(self, name: str, step: Read, index: int) -> None:
        super().__init__(name, can_seek=False)
        self._step, self._index = step, index

    def _open(self, state: Any, epoch: int) -> tuple[Any, Iterator[Any]]:
        return None, execution.read_shard(self._step, self._index)


class SequentialStore(RowStore):
    """Steps that cannot be divided, which datasets reads just as it would in the first epoch.

    In later epochs datasets would shuffle anew before a ``skip``, and so let held-out rows in.
    """

    def __init__(self, name: str, step: Step, new_stream: Callable[[], Any]) -> None:
        # datasets' own state leaves out the rows in a shuffle buffer.
        may_buffer = any(isinstance(each, steps.Shuffle | steps.Unknown) for each in step.walk())
        super().__init__(name, can_seek=not may_buffer)
        self._new_stream = new_stream

    @staticmethod
    def of_step(name: str, step: Step) -> "SequentialStore":
        """Return a store of the rows that one step yields."""
        return SequentialStore(name, step, partial(execution.stream_up_to, step))

    @staticmethod
    def of_stream(name: str, description: Description, keep_split: bool) -> "SequentialStore":
        """Return a store of the finished rows of a whole stream."""
        new_stream = partial(execution.copy_stream, description, keep_split)
        return SequentialStore(name, description.last_step, new_stream)

    def _open(self, state: Any, epoch: int) -> tuple[Any, Iterator[Any]]:
        stream = self._new_stream()
        if state is not None:
            stream.load_state_dict(state)
        return stream, iter(stream)


class SlicedTableStore:
    """Arrow tables after ``skip`` or ``take``, which are read as tables because that is faster."""

    def __init__(self, name: str, step: Step) -> None:
        self._step, self._by_row = step, SequentialStore.of_step(name, step)

    @staticmethod
    def can_read(step: Step) -> bool:
        """Report whether a step only leaves out rows or columns of stored tables."""
        kinds = steps.Read, steps.SkipOrTake, steps.SelectColumns
        return all(isinstance(each, kinds) and each.has_tables for each in step.walk())

    def blocks(
        self, size: int, start: BlockStart, epoch: int
    ) -> Iterator[tuple[Block, str | None]]:
        state = start.state
        saved = json.loads(state).get(_TABLE_STATE) if state else None
        if (
            start.stored_rows and saved is None
        ):  # a replay, or a state that was saved between two rows
            yield from self._by_row.blocks(size, start, epoch)
            return
        stream = execution.stream_up_to(self._step).with_format("arrow")
        if saved is not None:
            stream.load_state_dict(saved)
        for table in stream.iter(size):
            yield table, state
            state = state_as_json({_TABLE_STATE: stream.state_dict()})
