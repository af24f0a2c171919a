"""Chooses how large a training batch may be, and how many layers it recomputes.

A *probe* is a forward and backward pass whose memory is measured, and a *profile* is all the
probes of a model. The *budget* is the memory that one batch may use: the limit, less the *fixed*
part, which is the weights, the gradients and the optimizer's state. The Go package ``memory`` turns
a profile and a budget into decisions.

``MemoryPlan`` probes a model before the first step, and ``MemoryWatcher`` uses a run's own
micro-batches as its probes. ``meters`` measure a device, ``layers`` watches and switches the
model's layers, and ``limit`` finds the budget. ``offloaded`` plans for a model whose batches run
together.
"""

from lockstep._memory.limit import size_text as size_text
from lockstep._memory.offloaded import Group as Group
from lockstep._memory.plan import MemoryPlan as MemoryPlan
from lockstep._memory.watcher import MemoryWatcher as MemoryWatcher
