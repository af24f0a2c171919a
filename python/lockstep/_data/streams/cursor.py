"""Writes down where a window lies in a stream. docs/formats.md describes the text."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep._data.streams.buffer import ShardBuffer
from lockstep._data.streams.messages import Reread
from lockstep._data.streams.mixture_progress import ComponentProgress, MixtureProgress
from lockstep._data.streams.shards import BlockStart, ShardId
from lockstep._errors import InputError

# The keys in the stored JSON, for the attributes whose names differ from their keys.
_STORED_KEYS = {
    "progress": "account",
    "buffers": "runs",
    "shard_counts": "counts",
    "components": "tallies",
    "repetition": "lap",
    "finished_repetitions": "laps",
    "surplus": "lead",
    "no_draws_yet": "idle",
    "stopped": "spent",
}
_ATTRIBUTES = {key: attribute for attribute, key in _STORED_KEYS.items()}


@dataclass
class Cursor:
    """Everything that is needed to read a window again, and to go on from there.

    Attributes:
        identity: The ``Division.identity`` of the stream.
        group_size: The loader's argument.
        progress: How far the components have been read.
        window: The window's number in the epoch.
        size: How many samples the window has.
        recent_draws: How many draws the latest reads took, with older reads counting less.
        recent_load: How much of a window those reads filled, in tokens. The ratio of these two
            numbers sizes the next read.
        rows_before: How many rows the epoch's earlier windows had.
        steps_before: How many steps the epoch had taken before the window's latest plan.
        buffers: Each shard's buffer, and the request that fills the buffer again.
    """

    identity: str
    group_size: int | None
    progress: MixtureProgress
    window: int = 0
    size: int = 0
    recent_draws: float = 0
    recent_load: float = 0
    rows_before: int = 0
    steps_before: int = 0
    buffers: dict[ShardId, tuple[ShardBuffer, Reread]] = field(default_factory=dict)

    def to_text(self) -> str:
        """Return the cursor as a checksum, a space and JSON."""
        buffers = [
            [key, buffer.start, buffer.draws, buffer.ended, *reread]
            for key, (buffer, reread) in self.buffers.items()
        ]
        components = [_to_keys(each) for each in self.progress.components]
        progress = _to_keys(self.progress, components=components)
        text = json.dumps(_to_keys(self, progress=progress, buffers=buffers), separators=(",", ":"))
        return f"{_checksum(text)} {text}"

    @classmethod
    def from_text(cls, saved: str) -> "Cursor":
        """Read what ``to_text`` wrote. The buffers are empty until the mixer restores them."""
        checksum, _, text = saved.partition(" ")
        if not text or checksum != _checksum(text):
            raise InputError("the state is damaged: 'cursor' does not match its checksum")
        fields = json.loads(text, object_hook=_to_attributes)
        components = [ComponentProgress(**each) for each in fields["progress"]["components"]]
        progress = MixtureProgress(**fields["progress"] | {"components": components})
        buffers = {}
        for key, start, draws, ended, block_start, *rows in fields["buffers"]:
            buffer = ShardBuffer(start=start, draws=draws, ended=ended)
            buffers[ShardId(*key)] = buffer, Reread(BlockStart(*block_start), *rows)
        return cls(**fields | {"progress": progress, "buffers": buffers})


def _to_keys(value: Any, **replacements: Any) -> dict[str, Any]:
    return {_STORED_KEYS.get(name, name): v for name, v in (vars(value) | replacements).items()}


def _to_attributes(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {_ATTRIBUTES.get(key, key): value for key, value in stored.items()}


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
