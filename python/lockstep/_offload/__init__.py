"""Runs a model whose weights do not fit in memory. Its words:

weight
    A parameter that stays in the checkpoint until an operator reads it.
step
    The weights that one operator reads.
trace
    The steps from the start of one call of the model to the start of the next, so a backward
    pass belongs to the call before it.
arena
    The memory, as large as the budget, in which weights take turns.
slot
    The stretch of the arena that one weight takes up.
plan
    For one trace, which weight goes to which slot at which step. ``lockstep offload`` makes it.

An operator meets an ``OffloadedTensor``, which asks the ``Streamer`` for the step's weights. That
asks the ``Follower`` what the plan wants where, and has the ``Arena`` load it. The arena alone
knows what it holds, so a plan that the model has left costs time and never changes a result.
"""

from lockstep._offload.install import offload
from lockstep._offload.pretrained import offload_pretrained

__all__ = ["offload", "offload_pretrained"]
