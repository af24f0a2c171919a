"""Runs a model whose weights do not fit in memory, by reading them from its checkpoint.

Terms
-----
weight
    A parameter that stays in the checkpoint until an operator reads it.
step
    The weights that one operator reads. This is not an optimizer's step.
trace
    The steps from the start of one call of the model to the start of the next call. A backward
    pass therefore belongs to the trace of the call before it.
chunk
    What occupies one slot: a weight, or a part of a training state.
arena
    One block of memory, as large as the budget, into which weights are loaded.
slot
    The range of the arena that one weight occupies.
plan
    For one trace, which weight is loaded into which slot at which step. The Go planner makes it.
stack
    A three-dimensional weight that holds one matrix for each expert of a layer.
slice
    One expert's matrix of a stack. A slice is loaded by itself, like a weight.

The central types
-----------------
=================== ======================= ======================================================
``StoredTensor``    checkpoint/stored.py    says where a tensor's bytes lie in the files
``Weight``          weight.py               a stored tensor with its name, dtype and slot size
``Catalog``         install/catalog.py      decides which ``Weight`` each parameter becomes
``OffloadedTensor`` tensor/offloaded.py     replaces a parameter, and intercepts its operators
``Streamer``        streamer.py             one for each model; gets each step's weights loaded
``PlanTracker``     placement/tracker.py    records traces, and says what the plan loads where
``ExpertCache``     placement/experts.py    does the same for slices, which cannot be planned
``Arena``           memory/arena.py         knows which weight is in which slot, and loads it
=================== ======================= ======================================================

From an operator to the disk
----------------------------
1. PyTorch hands every operator that has an offloaded argument to ``OffloadedTensor``.
2. ``OffloadedTensor`` calls ``Streamer.run`` with the operator's step.
3. The streamer asks the ``PlanTracker`` for the slots of this step's weights, and of the weights
   that should be prefetched now.
4. The ``Arena`` evicts whatever occupies those slots, and queues the loads on its reader thread.
5. The streamer waits for the step's own weights, and runs the operator on ordinary tensors that
   point into the arena.

A plan only says where weights should be, and the arena alone knows where they are. A model that
departs from its plan therefore runs more slowly, and never computes with the wrong bytes.

``scoring/`` builds ``score`` on top of this: it pauses several calls before each step, so that they
share the step's load. ``training/`` serves the same tensors from a state that changes.
"""

from lockstep._offload.install.offload import offload
from lockstep._offload.install.pretrained import offload_pretrained
from lockstep._offload.report import save_offload_plan
from lockstep._offload.scoring.score import score
from lockstep._offload.training.accumulation import accumulate
from lockstep._offload.training.optimizer import OffloadedOptimizer, offload_optimizer

__all__ = [
    "OffloadedOptimizer",
    "accumulate",
    "offload",
    "offload_optimizer",
    "offload_pretrained",
    "save_offload_plan",
    "score",
]
