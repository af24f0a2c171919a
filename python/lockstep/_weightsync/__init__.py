"""Moves weights from one sharding to another. Its words are those of the Go package ``reshard``.

``weights`` reads what a rank has as ``pieces``. A ``session`` has the first rank pair them up by
``matching`` and get a ``program`` for each rank, which an ``executor`` carries out over a
``transport``. The ranks of a session are those of a process group, or else the trainer's together
with the workers of ``vllm`` servers. Two more words:

loader
    A receiver that learns where weights go only once it knows their names.
wave
    Transfers that finish together. The first has all that is written in place, and each later one
    a few whole weights that a loader wants to place itself.
"""

from lockstep._weightsync.sync import WeightSync as WeightSync
