"""Moves weights from one sharding to another.

A sync has these stages:

1. On each rank, ``reader`` turns the ``send`` and ``receive`` arguments into ``views`` of the
   weights' memory, and describes those views as a ``layout``.
2. A ``session`` collects all layouts on the first rank. There ``matching`` pairs senders with
   receivers, and ``program`` asks the Go planner for each rank's transfers.
3. In each run, every rank's ``executor`` carries out its transfers over a ``transport``.

The ranks of a session are those of one process group (``ranks``), or the trainer's ranks together
with the workers of ``vllm`` servers. They stay in step, and fail together, by a ``coordinator``.

The words are those of the Go package ``reshard``, and two more:

box
    A rectangular part of a weight, given by its first index and its size in each dimension.
bucket
    The boxes that one transfer carries from one rank to another.
loader
    A receiver, such as vLLM, that says where weights go only after it has been told their names.
wave
    A set of transfers that finish together. The first wave has all weights that are written in
    place. Each later wave has a few whole weights that a loader copies into its model itself.
"""

from lockstep._weightsync.sync import WeightSync as WeightSync
