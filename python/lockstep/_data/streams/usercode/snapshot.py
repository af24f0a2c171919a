"""The result of inspecting the user's functions."""

from typing import NamedTuple


class Snapshot(NamedTuple):
    """What some functions can reach at one moment. Equal values give equal hashes in any process.

    Attributes:
        hashes: For each variable or attribute that the functions read, a hash of its value.
        iterators: The variables that hold an iterator, such as a database cursor.
        rank_lookups: The names by which the functions ask for their rank.
        cached: A hash of each cached result, by a name and a number that identify the cache. A new
            result is not a difference, but a result that has changed since it was cached is one.
    """

    hashes: dict[str, int]
    iterators: set[str]
    rank_lookups: set[str]
    cached: dict[tuple[str, int], int]

    def differences(self, other: "Snapshot") -> set[str]:
        """Return the names whose values differ between two snapshots."""
        names = {name for name, _ in self.hashes.items() ^ other.hashes.items()}
        shared = self.cached.keys() & other.cached.keys()
        return names | {key[0] for key in shared if self.cached[key] != other.cached[key]}

    def with_results_of(self, later: "Snapshot") -> "Snapshot":
        """Add the results that have been cached since, so that a change in them can be found."""
        return self._replace(cached={k: self.cached.get(k, v) for k, v in later.cached.items()})
