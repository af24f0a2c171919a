"""One block's attention with a soft cap, in the form of the CPU's flash kernel, which has none.

A block has all the keys that its queries see, so the backward pass takes the softmax again. It does
not read the log-sum-exps, and therefore knows nothing of sinks.
"""

import torch
from torch import Tensor


def capped_forward(
    *states: Tensor, mask: Tensor, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exps, given the queries, the keys and the values."""
    query, key, value = map(_precise, states)
    scores = (query * (scale / cap) @ key.mT).tanh_().mul_(cap).add_(mask)
    weights = scores.softmax(-1)
    # The largest weight is far from zero, so its logarithm is precise.
    return weights @ value, scores.amax(-1) - weights.amax(-1).log()


def capped_backward(*tensors: Tensor, mask: Tensor, scale: float, cap: float) -> tuple[Tensor, ...]:
    """Return the states' gradients. The tensors are those that ``cpu_flash_backward`` takes."""
    gradient, query, key, value, output, _ = map(_precise, tensors)
    bounded = (query * (scale / cap) @ key.mT).tanh_()
    weights = torch.add(mask, bounded, alpha=cap).softmax(-1)
    of_scores = (gradient @ value.mT).sub_((gradient * output).sum(-1, keepdim=True)).mul_(weights)
    of_scores.addcmul_(of_scores, bounded.square_(), value=-1)  # The slope of tanh is 1 - tanh^2.
    return of_scores @ key * scale, of_scores.mT @ query * scale, weights.mT @ gradient


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
