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
stack
    A weight with a matrix for each expert of a layer. One such matrix is a part.
visit
    The operators that read one layer's stacks before any reads another's.

An operator meets an ``OffloadedTensor``, which asks the ``Streamer`` for the step's weights. That
asks the ``Follower`` what the plan wants where, and has the ``Arena`` load it. The arena alone
knows what it holds, so a plan that the model has left costs time and never changes a result.
A router's choice cannot be planned, so for a stack the ``ExpertCache`` takes the follower's place.
"""

from lockstep._offload.install import offload
from lockstep._offload.pretrained import offload_pretrained
from lockstep._offload.report import save_offload_plan
from lockstep._offload.score import score

__all__ = ["offload", "offload_pretrained", "save_offload_plan", "score"]
