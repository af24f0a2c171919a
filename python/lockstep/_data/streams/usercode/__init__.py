"""Inspects the values that the user's functions can reach, without giving the functions any row.

Two facts decide which processes may read a stream. A function that changes a value which it also
reads has *state*, so one process must give it all rows. A function that reaches different values on
different ranks may be dividing the stream itself. Both are found by comparing two snapshots.

``inspection`` searches the reachable values, ``values`` hashes plain data, ``bytecode`` finds the
names that a function reads, and ``modules`` tells the user's code from that of libraries.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep._data.streams.usercode.inspection import Inspection
from lockstep._data.streams.usercode.modules import UserModules
from lockstep._data.streams.usercode.snapshot import Snapshot

__all__ = ["Snapshot", "UserCode"]


@dataclass(frozen=True)
class UserCode:
    """Some of the user's functions.

    Attributes:
        functions: Each function, with the keyword arguments that the stream gives it.
        summarize: Returns what to inspect in place of a dataset that a function refers to, and
            None for any other object.
    """

    functions: Sequence[tuple[Any, dict[str, Any]]] = ()
    summarize: Callable[[Any], Any] | None = None

    def snapshot(self, across_ranks: bool = False) -> Snapshot:
        """Inspect the functions.

        Args:
            across_ranks: Whether the snapshot is to be compared with those of other ranks, and not
                with a later one of this process. It then covers the functions' code too.
        """
        modules = UserModules(function for function, _ in self.functions)
        roots = [
            root
            for function, arguments in self.functions
            for root in [("the function", function), *arguments.items()]
        ]
        return Inspection(roots, modules, self.summarize, across_ranks).snapshot()
