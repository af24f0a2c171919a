"""Scores labels without ever holding the logits of a whole batch.

The model runs its own forward method, but its head returns *lazy logits*. These are a tensor that
has no memory, and that records what the model does to it, such as a soft cap. A cross-entropy of
lazy logits is computed in *tiles*, which are the logits of a few hundred tokens. Any operation that
is not recognized computes all the values first, and so gives the usual result by the usual way.

``hooks``
    makes a head return lazy logits during one call of the model.
``sources``, ``formula``
    say how the values of lazy logits are computed, first by the head and then by the model.
``operations``
    extends a formula by an operation, if it recognizes that operation.
``lazy``, ``logits``
    make a formula behave as a tensor, under autograd too.
``fields``, ``tiles``, ``sums``, ``scoring``
    define the scores of a label, compute those tile by tile, and differentiate them.
``usage``
    notices when a program keeps wasting that work.
``targets``
    runs a model and scores a batch's targets, for ``log_probs`` and the trainers.
"""

from lockstep._model.head.targets import score_targets

__all__ = ["score_targets"]
