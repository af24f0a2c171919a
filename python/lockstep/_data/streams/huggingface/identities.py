"""Tells the shards of Hugging Face streams apart."""

from collections.abc import Mapping
from typing import Any

import datasets

from lockstep._data.streams.identity import Identity, identify
from lockstep._upstream.datasets.map_style import fingerprint_of, stored_rows
from lockstep._upstream.datasets.steps import Read, Step


def shard_identities(step: Read) -> list[Identity]:
    """Return the identity of each shard that a step reads."""
    return identify([step.arguments_of(shard) for shard in range(step.shard_count)], _describe)


def combined_identity(last: Step) -> Identity:
    """Return one identity for all the shards that a step reads from, directly or not."""
    reads = (step for step in last.walk() if isinstance(step, Read))
    return Identity.of_all([identity for step in reads for identity in shard_identities(step)])


def origin_of(arguments: Mapping[str, Any]) -> str:
    """Return a hash that is the same on two ranks if a builder's arguments name the same data."""
    return identify([[dict(arguments)]], _describe)[0].origin


def sample_indices(count: int) -> list[int]:
    """Return the indices of the few rows that stand for a table which is too large to hash."""
    return [0, count // 2, count - 1] if count else []


def _describe(shard: Any) -> tuple[Any, Any] | None:
    """Return the content and the origin of a shard that ``to_iterable_dataset`` made."""
    if not isinstance(shard, datasets.Dataset):
        return None
    return (len(shard), stored_rows(shard, sample_indices(len(shard)))), fingerprint_of(shard)
