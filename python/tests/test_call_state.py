"""What Lockstep's hooks know about one call of a model must not reach any other call."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lockstep
from support import make_model, make_rows

IDS = torch.arange(12).view(2, 6)
PLAIN = {"input_ids": IDS, "labels": IDS, "use_cache": False}


def loss(model, batch):
    return model(**batch).loss


def prepared():
    """Return a model with the loader's hooks, and two batches with different shares of a step."""
    model = make_model().requires_grad_(False)
    loader = lockstep.PackedLoader(make_rows(12), 48, model=model, gradient_accumulation_steps=4)
    first, second, *_ = loader
    assert first["loss_share"] != second["loss_share"]
    return model, first, second


@pytest.mark.parametrize("function", [loss, lockstep.log_probs])
def test_calls_that_overlap_get_their_own_results(function):
    model, first, second = prepared()
    calls = [(function, first), (function, second), (loss, PLAIN)]
    want = [call(model, batch) for call, batch in calls]
    everyone = threading.Barrier(len(calls), timeout=60)

    def wait_for_the_other_calls(*_):
        everyone.wait()

    model.model.layers[0].register_forward_hook(wait_for_the_other_calls)
    with ThreadPoolExecutor(len(calls)) as pool:
        got = [pool.submit(call, model, batch) for call, batch in calls]
    torch.testing.assert_close([future.result() for future in got], want)


@pytest.mark.parametrize("function", [loss, lockstep.log_probs])
def test_an_interrupted_call_does_not_change_the_next(function):
    model, batch, _ = prepared()
    want = model(**PLAIN)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        function(model, batch)
    got = model(**PLAIN)
    torch.testing.assert_close((got.loss, got.logits), (want.loss, want.logits))


@pytest.mark.parametrize("inner", [loss, lockstep.log_probs])
@pytest.mark.parametrize("outer", [loss, lockstep.log_probs])
def test_another_model_may_run_in_the_middle_of_a_call(outer, inner):
    student, first, second = prepared()
    teacher, got = copy.deepcopy(student), []
    want = [inner(teacher, second), outer(student, first)]
    student.model.layers[0].register_forward_hook(lambda *_: got.append(inner(teacher, second)))
    got.append(outer(student, first))
    torch.testing.assert_close(got, want)


def test_log_probs_keeps_one_hook_that_ordinary_calls_compile_through():
    model, batch, _ = prepared()
    want, scored = lockstep.log_probs(model, batch), []
    whole = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(whole(**PLAIN).logits, model(**PLAIN).logits)
    torch.testing.assert_close(
        lockstep.log_probs(torch.compile(model, backend="eager"), batch), want
    )

    model.lm_head.register_forward_hook(lambda _, args, logits: scored.append(logits.shape[1]))
    torch.testing.assert_close(lockstep.log_probs(model, batch), want)
    assert scored == [(batch["labels"][:, 1:] != -100).sum()]
