"""Runs a causal language model on a batch, and scores the batch's targets."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from lockstep._model.head.fields import Request, Scores, Statistics
from lockstep._model.head.hooks import Selection, selecting
from lockstep._model.head.scoring import score_rows
from lockstep._model.skipping import only_at
from lockstep._model.targets import Targets


def score_targets(
    model: nn.Module,
    inputs: Mapping[str, Any],
    targets: Targets,
    temperature: float = 1.0,
    fields: Iterable[str] = (),
    expected_gradient: Tensor | None = None,
    statistics: Statistics | None = None,
) -> tuple[Scores, Any]:
    """Run a model, and score each target without holding the logits of all tokens.

    The scores are part of the autograd graph even if there are no targets.

    Args:
        model: A causal language model, with any adapter or wrapper.
        inputs: The model's keyword arguments, without ``labels``.
        temperature: The number by which the logits are divided.
        fields: Any of ``entropy``, ``is_top1``, ``mean_logits`` and ``log_sum_sq_probs``. Of these,
            only the entropy has a gradient.
        expected_gradient: The gradient that each log-probability is expected to get, up to a common
            factor. If that comes true, the head takes three matrix products instead of four. The
            result is exact in either case.
        statistics: A function from logits of the shape [tokens, vocabulary] to numbers for each
            token, which become the score ``statistics``.

    Returns:
        The scores by name, in the order of ``targets.places``, and the model's output. The scores
        always include ``log_probs``, and are on the head's device. The output's logits and its last
        hidden states must not be used.
    """
    request = Request(frozenset(fields), temperature, statistics)
    indices, rows = targets.places.unique(return_inverse=True)
    selection = Selection(indices, inputs["input_ids"].shape[1])
    with selecting(model, selection), only_at(model, indices):
        output = model(**inputs)
    logits: Tensor = output if isinstance(output, Tensor) else output.logits
    logits = logits[0] if selection.reached_head else selection.pick(logits)
    return score_rows(logits.float(), rows, targets.labels, request, expected_gradient), output
