"""Reads the shards that one process is given."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from lockstep._data.streams.blocks import RowCheck, ShardBlock, read_blocks, run_block
from lockstep._data.streams.messages import ReadResult, Request, Reread, checksum_of
from lockstep._data.streams.open_shard import OpenShard
from lockstep._data.streams.row_store import RowStore, copy_row, replay
from lockstep._data.streams.samples import Checks
from lockstep._data.streams.shards import NO_ROW, BlockStart, Shard, ShardId, Stream
from lockstep._data.streams.usercode import UserCode
from lockstep._errors import InputError

_ROWS_TO_PEEK = 32  # of each component


class FirstRows(NamedTuple):
    """What a reader has found at the start of a component.

    Attributes:
        rows: The first rows that have tokens.
        shards: How many shards were opened to find those rows.
        state_variables: The variables in which the user's functions kept state meanwhile.
    """

    rows: list[Any]
    shards: int
    state_variables: set[str]


class Reader:
    """Reads shards. The first pass goes on from the rows that the reader has peeked at.

    Args:
        stream: The stream.
        watches_state: Whether to look for state in the user's functions.

    Attributes:
        is_abandoned: A function that says whether a read in progress should stop.
    """

    def __init__(self, stream: Stream, watches_state: bool) -> None:
        self._stream, self._watches_state = stream, watches_state
        self.is_abandoned: Callable[[], bool] = lambda: False
        self._open_shards: dict[ShardId, OpenShard] = {}
        # The blocks of each shard that has been peeked at, by the ``id`` of the shard.
        self._peeked: dict[int, Iterator[ShardBlock]] = {}
        self._watched_code = stream.code if watches_state else UserCode()

    def peek(self, check: RowCheck[Any], component: int) -> FirstRows:
        """Return a component's first rows, and keep them for the next pass.

        Args:
            check: Returns a row as it is, or None if the row has no tokens.
            component: The component.
        """
        code = self._stream.components[component].code if self._watches_state else UserCode()
        before = code.snapshot()
        is_first_row = True

        def check_and_watch(row: Any, place: str) -> Any:
            """Record what the functions cached for the first row, in case later rows change it."""
            nonlocal before, is_first_row
            if is_first_row:
                before, is_first_row = before.with_results_of(code.snapshot()), False
            return check(row, place)

        rows: list[Any] = []
        opened = 0
        for shard in self._stream.components[component].shards:
            rows += self._peek_at(shard, opened, check_and_watch, _ROWS_TO_PEEK - len(rows))
            opened += 1
            if len(rows) == _ROWS_TO_PEEK:
                break
        return FirstRows(rows, opened, before.iterators | before.differences(code.snapshot()))

    def _peek_at(self, shard: Shard, number: int, check: RowCheck[Any], count: int) -> list[Any]:
        rows: list[Any] = []
        kept, blocks = [], read_blocks(shard, BlockStart(), 0)
        for block in blocks:
            salt = [*_salt(0, 0, number), block.first_row]
            # The functions may change the stored rows, which another epoch has to shuffle anew.
            stored = copy_row(block.rows) if shard.functions.shuffles else block.rows
            for_peek, for_pass = itertools.tee(shard.functions.apply(stored, salt))
            checked = run_block(shard, block._replace(output=for_peek), check, salt)
            usable = (row for row, _ in checked if row is not NO_ROW and row is not None)
            rows += (found := list(itertools.islice(usable, count - len(rows))))
            # A filter may drop any number of whole blocks, which must not fill the memory.
            kept.append(block._replace(rows=block.rows if found else [], output=for_pass))
            if len(rows) == count:
                break
        self._peeked[id(shard)] = itertools.chain(_drain(kept), blocks)
        return rows

    def begin(self, checks: Checks, epoch: int, stateful: bool) -> None:
        """Start a pass, in which the user's functions are known to have state or not."""
        self._checks, self._epoch, self._stateful = checks, epoch, stateful
        self._first_snapshot = None if stateful else self._watched_code.snapshot()

    def changed_variables(self) -> set[str]:
        """Return the variables that the user's functions have changed although none should."""
        if self._first_snapshot is None:
            return set()
        now = self._watched_code.snapshot()
        self._first_snapshot = self._first_snapshot.with_results_of(now)
        return self._first_snapshot.differences(now)

    def close(self) -> None:
        """Close all shards."""
        self._open_shards.clear()
        self._peeked.clear()

    def read(self, requests: Mapping[ShardId, Request]) -> dict[ShardId, ReadResult]:
        """Answer a request for each of some shards. A request to close a shard has no answer."""
        results = {}
        for key, request in requests.items():
            if isinstance(request, Reread):
                results[key] = self._reread(key, request)
            elif request is not None:
                shard = self._open_shards.get(key) or self._open(key, BlockStart())
                if isinstance(request, str):
                    results[key] = shard.read(keep=False)
                else:
                    results[key] = shard.read(to_draw=request)
            if request is None or results[key].ended:
                self._open_shards.pop(key, None)
        return results

    def _open(self, key: ShardId, start: BlockStart) -> OpenShard:
        shard, salt = self._stream.shard(key), _salt(self._epoch, key.repetition, key.number)
        blocks = self._blocks_after_peek(key, start) or read_blocks(shard, start, self._epoch)
        opened = OpenShard(shard, blocks, start, salt, self._checks, self.is_abandoned)
        self._open_shards[key] = opened
        return opened

    def _blocks_after_peek(self, key: ShardId, start: BlockStart) -> Iterator[ShardBlock] | None:
        """Return a shard's blocks from a position on, if the peek's iterator can give them."""
        shard = self._stream.shard(key)
        blocks = self._peeked.pop(id(shard), None)
        to_skip, remainder = divmod(start.stored_rows, shard.block_size)
        has_other_rows = self._epoch and hasattr(self._stream.pytorch_dataset, "set_epoch")
        if blocks is None or has_other_rows or start.state or remainder:
            return None
        if to_skip and isinstance(shard.store, RowStore):
            replay(itertools.islice(blocks, to_skip), shard.name, to_skip, "block")
        else:
            deque(itertools.islice(blocks, to_skip), maxlen=0)
        if shard.functions.shuffles and (self._epoch or key.repetition) and not self._stateful:
            # The peek has shuffled its blocks as for epoch 0, so they go through the steps again.
            return (block._replace(output=None) if len(block.rows) else block for block in blocks)
        return blocks

    def _reread(self, key: ShardId, saved: Reread) -> ReadResult:
        """Seek by the saved state. If that fails or gives other rows, replay the shard instead."""
        for start in dict.fromkeys([saved.block_start, saved.block_start._replace(state=None)]):
            with contextlib.suppress(Exception) if start.state else contextlib.nullcontext():
                shard = self._open(key, start)
                passed = shard.read(to_row=saved.start, keep=False).block_starts
                result = shard.read(to_row=saved.stop)
                if shard.row == saved.stop and checksum_of(result.infos) == saved.checksum:
                    result.block_starts[:0] = [start, *passed[1:]]
                    return result
        about_state = (
            "; the stream's functions have state, which was rebuilt from the start of the epoch, "
            "so if their state is only a cache, pass stateful=False"
        )
        raise InputError(
            f"{self._stream.shard(key).name} does not repeat the rows that it gave before the "
            "state was saved, so what is left of it is unknown",
            "read and tokenize as the saved run did, with a seed for whatever is random, or start "
            f"without its state{about_state if self._stateful else ''}",
            ["stateful"] if self._stateful else [],
        )


def _salt(epoch: int, repetition: int, shard: int) -> list[int]:
    """Return the numbers that make each reading of a shard shuffle its rows in another way."""
    return [epoch, repetition, shard]


def _drain(blocks: list[ShardBlock]) -> Iterator[ShardBlock]:
    """Yield the blocks of a list, removing each so that its memory can be freed."""
    blocks.reverse()
    while blocks:
        yield blocks.pop()
