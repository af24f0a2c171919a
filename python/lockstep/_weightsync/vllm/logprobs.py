"""Checks that a server computes what the trainer does, which equal bytes do not show."""

import random
import statistics
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule

from lockstep._weightsync import zero
from lockstep._weightsync.vllm.http import Server, ServerError

_TOKENS = 33

# By bits, the median difference that rounding explains, over the scores' standard deviation.
_TOLERANCES = {32: 0.005, 16: 0.1, 8: 0.4}


class Scoring(NamedTuple):
    """How a server scores tokens."""

    bits: int  # of its arithmetic, or 8 if it is quantized
    gives_logits: bool


class Expected(NamedTuple):
    prompt: list[int]
    logits: list[float]  # of each token after the first
    logprobs: list[float]
    bits: int


@torch.no_grad()
def from_model(model: Any) -> Expected | None:
    """Score a fixed prompt, if this is a language model. Ranks that share it call this together."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is None:
        return None
    table = model.get_input_embeddings().weight
    vocabulary = zero.shape_of(table)[0]
    draw = random.Random(0)  # away from both ends, where the special tokens are
    prompt = [draw.randrange(vocabulary // 8, vocabulary * 7 // 8) for _ in range(_TOKENS)]
    dtypes: list[torch.dtype] = []  # before any wrapper hides that it computed in 16 bits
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
    logits, chosen = logits.float().cpu(), (range(_TOKENS - 1), prompt[1:])
    bits = 32 if all(dtype.itemsize >= 4 for dtype in dtypes) else 16
    return Expected(prompt, logits[chosen].tolist(), logits.log_softmax(-1)[chosen].tolist(), bits)


def disagreement(
    server: Server, model: str, scoring: Scoring, expected: Expected, patient: bool = False
) -> str | None:
    """Say how a server's log-probabilities differ, if by more than its precision explains."""
    request = {"model": model, "prompt": expected.prompt, "max_tokens": 1, "temperature": 0}
    answer = server.post("/v1/completions", request | {"prompt_logprobs": 0}, patient=patient)
    try:
        scored = zip(expected.prompt[1:], answer["choices"][0]["prompt_logprobs"][1:], strict=True)
        theirs = torch.tensor([scores[str(token)]["logprob"] for token, scores in scored])
    except (LookupError, TypeError, ValueError):  # as when the request was aborted
        raise ServerError("did not score the prompt that checks its weights") from None
    ours = torch.tensor(expected.logits if scoring.gives_logits else expected.logprobs)
    difference = float((theirs - ours).abs().median())
    allowed = rounding(expected, min(scoring.bits, expected.bits))
    if difference <= allowed:
        return None
    return (
        f"gives log-probabilities that differ from the trainer's by {difference:.2g}, "
        f"where rounding explains {allowed:.2g}"
    )


def rounding(expected: Expected, bits: int) -> float:
    """Return the median difference that rounding explains, in the layers and of the logits."""
    last_digit = torch.finfo(torch.float32 if bits >= 32 else torch.bfloat16).eps
    spread, size = (
        float(torch.tensor(expected.logprobs).std()),
        statistics.median(map(abs, expected.logits)),
    )
    return _TOLERANCES[bits] * spread + last_digit * size + 1e-5
