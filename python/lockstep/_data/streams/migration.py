"""Turns the cursor of a version 1 state into one of today's.

Version 1 knew shards only by their base names, and left out the sources that had a weight of 0.
"""

import itertools
from dataclasses import replace

from lockstep._data.streams.cursor import Cursor
from lockstep._data.streams.division import Division
from lockstep._data.streams.identity import short_hash
from lockstep._data.streams.mixer import Account

_MOST_TRIALS = 10_000  # choices of the sources that the saved run left out


def migrate(cursor: Cursor, division: Division, weights: list[float]) -> Cursor:
    """Return the cursor for today's sources, or as it is if it belongs to other shards."""
    saved = cursor.account
    # The weights are most likely the same as they were.
    likeliest = sorted(range(len(weights)), key=lambda source: not weights[source])
    choices = map(sorted, itertools.combinations(likeliest, len(saved.counts)))
    for sources in itertools.islice(choices, _MOST_TRIALS):
        names = [short_hash([part[source] for source in sources]) for part in division.base_names]
        if short_hash(names) == cursor.identity:
            break
    else:
        return cursor

    fresh = Account.fresh(list(division.counts), saved.shuffle)
    for source, counts, tally in zip(sources, saved.counts, saved.tallies, strict=True):
        fresh.counts[source], fresh.tallies[source] = counts, tally
    account = replace(saved, counts=fresh.counts, tallies=fresh.tallies)
    runs = {key._replace(source=sources[key.source]): run for key, run in cursor.runs.items()}
    return replace(cursor, identity=division.identity, account=account, runs=runs)
