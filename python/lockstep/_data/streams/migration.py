"""Turns the cursor of a version 1 state into a cursor of the current version.

Version 1 identified shards only by their names, and left out the components with a weight of 0.
"""

import itertools
import re
from dataclasses import replace

from lockstep._data.streams.cursor import Cursor
from lockstep._data.streams.division import Division
from lockstep._data.streams.identity import short_hash
from lockstep._data.streams.mixture_progress import MixtureProgress

_MAX_GUESSES = 10_000  # of which components the saved run had


def migrate(cursor: Cursor, division: Division, weights: list[float]) -> Cursor:
    """Return the cursor for all of the stream's components.

    A cursor that belongs to other shards is returned unchanged, for the caller to refuse.
    """
    saved = cursor.progress
    components = _find_saved_components(cursor, division, weights)
    if components is None:
        return cursor
    full = MixtureProgress.at_start(list(division.shard_counts), saved.shuffle)
    for old, new in enumerate(components):
        full.shard_counts[new], full.components[new] = (
            saved.shard_counts[old],
            saved.components[old],
        )
    progress = replace(saved, shard_counts=full.shard_counts, components=full.components)
    buffers = {
        key._replace(component=components[key.component]): buffer
        for key, buffer in cursor.buffers.items()
    }
    return replace(cursor, identity=division.identity, progress=progress, buffers=buffers)


def _find_saved_components(
    cursor: Cursor, division: Division, weights: list[float]
) -> list[int] | None:
    """Find the components whose shards' names give the identity that was saved."""
    names = [
        [list(map(_version_1_name, shards)) for shards in partition]
        for partition in division.shard_names
    ]
    # The components that have a weight now are the likeliest to have had one then.
    likeliest = sorted(range(len(weights)), key=lambda component: not weights[component])
    guesses = map(sorted, itertools.combinations(likeliest, len(cursor.progress.components)))
    for guess in itertools.islice(guesses, _MAX_GUESSES):
        hashes = [short_hash([partition[component] for component in guess]) for partition in names]
        if short_hash(hashes) == cursor.identity:
            return guess
    return None


def _version_1_name(name: str) -> str:
    """Version 1 called a component a source, and left the directory out of a file's name."""
    return re.sub(r"\(.*/", "(", re.sub(r"^(shard \d+ of) component", r"\1 source", name))
