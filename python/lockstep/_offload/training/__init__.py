"""Trains every weight of a model whose weights, gradients and optimizer state do not fit.

The arena, the plans and the tensors are those of frozen offloading. This package adds chunks that
change, and are therefore written back before their slots are reused.

Terms
-----
layer
    The weights that are loaded together: those of an entry of a ``ModuleList``, or the own weights
    of a module outside such a list.
open layer
    The layer that operators are reading now.
shard
    The part of one weight that this rank stores and updates. With one rank, it is the whole weight.
moment
    A tensor of the optimizer's state that has one value for each element of a weight.
piece
    A range of a layer's shards. A piece has one chunk for its gradient and one for each moment, so
    that only the weights of a large layer have to fit in the arena at once.
segment
    The part of one shard that lies in one piece.
store
    Where the chunks are kept while they are not in the arena: a file, or the host's memory.

One optimizer step
------------------
1. The backward pass delivers a layer's gradients. When it moves on to the next layer, they are
   averaged over the ranks and added to the pieces, and their norms are noted.
2. ``optimizer.step()`` computes the factor for clipping from those norms. It notes the factor and
   the learning rate with each shard, and moves no data.
3. The next forward pass, or anything else that reads a layer, first applies the layer's update. The
   update thus uses a load that was needed anyway, and its transfers overlap with earlier layers.

The central types
-----------------
====================== ============= ===========================================================
``TrainedTensor``      parameter.py  replaces a parameter, and hands its gradient on
``TrainingSource``     source.py     one for each model; opens layers, and takes gradients
``Ranks``              ranks.py      gathers weights and averages gradients, in any order
``ShardedState``       state.py      reads and changes this rank's shards
``ChunkCache``         cache.py      has the chunks of a step in the arena, by the plan
``OffloadedOptimizer`` optimizer.py  a ``torch.optim.Optimizer`` that schedules the updates
====================== ============= ===========================================================
"""
