"""Checks that a server computes what the trainer does, by comparing log-probabilities.

Checksums cannot show that: equal weights give other outputs under another config.
"""

import random
import statistics
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule

from lockstep._upstream import deepspeed
from lockstep._weightsync.vllm.client import Server, ServerError

_PROMPT_TOKENS = 33

# For each precision in bits, the median difference that rounding in the layers can explain, as a
# share of the standard deviation of the log-probabilities.
_TOLERANCES = {32: 0.005, 16: 0.1, 8: 0.4}


class Scoring(NamedTuple):
    """How a server scores tokens.

    Attributes:
        bits: The precision of its arithmetic, or 8 if it is quantized.
        gives_logits: Whether it returns logits in place of log-probabilities.
    """

    bits: int
    gives_logits: bool


class Expected(NamedTuple):
    """The trainer's scores for each token of a prompt after the first, and their precision."""

    prompt: list[int]
    logits: list[float]
    logprobs: list[float]
    bits: int


@torch.no_grad()
def from_model(model: Any) -> Expected | None:
    """Score a fixed prompt, or return None if this is not a transformers language model.

    The ranks that share the model must call this together.
    """
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is None:
        return None
    table = model.get_input_embeddings().weight
    vocabulary = deepspeed.whole_shape(table)[0]
    draw = random.Random(0)
    # Special tokens are at the ends of a vocabulary, so the prompt avoids both ends.
    prompt = [draw.randrange(vocabulary // 8, vocabulary * 7 // 8) for _ in range(_PROMPT_TOKENS)]
    # The head's own output shows the precision, since a wrapper may cast the logits to float32.
    dtypes: list[torch.dtype] = []
    hook = head.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    modes = {module: module.training for module in model.modules()}
    try:
        tokens = torch.tensor([prompt], device=table.device)
        with torch.compiler.set_stance("force_eager"):
            logits = model.eval()(input_ids=tokens, use_cache=False).logits[0, :-1]
    finally:
        hook.remove()
        for module, training in modes.items():
            module.training = training
            if isinstance(module, FSDPModule):
                module.reshard()
    logits, chosen = logits.float().cpu(), (range(_PROMPT_TOKENS - 1), prompt[1:])
    bits = 32 if all(dtype.itemsize >= 4 for dtype in dtypes) else 16
    return Expected(prompt, logits[chosen].tolist(), logits.log_softmax(-1)[chosen].tolist(), bits)


def compare(
    server: Server, model: str, scoring: Scoring, expected: Expected, deadline: bool = True
) -> str | None:
    """Describe how a server's log-probabilities differ, or return None if rounding explains it."""
    request = {"model": model, "prompt": expected.prompt, "max_tokens": 1, "temperature": 0}
    answer = server.post("/v1/completions", request | {"prompt_logprobs": 0}, deadline=deadline)
    try:
        scored = zip(expected.prompt[1:], answer["choices"][0]["prompt_logprobs"][1:], strict=True)
        theirs = torch.tensor([scores[str(token)]["logprob"] for token, scores in scored])
    except (LookupError, TypeError, ValueError):  # The server may have aborted the request.
        raise ServerError("did not score the prompt that checks its weights") from None
    ours = torch.tensor(expected.logits if scoring.gives_logits else expected.logprobs)
    difference = float((theirs - ours).abs().median())
    allowed = _rounding_error(expected, min(scoring.bits, expected.bits))
    if difference <= allowed:
        return None
    return (
        f"gives log-probabilities that differ from the trainer's by {difference:.2g}, "
        f"where rounding explains {allowed:.2g}"
    )


def _rounding_error(expected: Expected, bits: int) -> float:
    """Return the median difference that rounding in the layers and in the logits can explain."""
    last_digit = torch.finfo(torch.float32 if bits >= 32 else torch.bfloat16).eps
    spread, size = (
        float(torch.tensor(expected.logprobs).std()),
        statistics.median(map(abs, expected.logits)),
    )
    return _TOLERANCES[bits] * spread + last_digit * size + 1e-5
