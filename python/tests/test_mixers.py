"""Layers that mix tokens without Lockstep's attention are found, and keep samples apart."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import checkpoint

import kinds
import lockstep
from calls import assert_same, forked_rows, labelled, padded, results
from kinds import assert_same_gradient, gradient, tiny
from trees import distinct_tokens, make_trees


class RunningMean(nn.Module):
    """Mixes tokens in a way that no list of layers or kernels knows."""

    def __init__(self, mlp, strength):
        super().__init__()
        self.mlp, self.strength = mlp, nn.Parameter(torch.tensor(strength))

    def forward(self, states):
        counts = torch.arange(1, states.shape[1] + 1)[:, None]
        return self.mlp(states + self.strength * states.cumsum(1) / counts)


def with_running_mean(strength=1.0):
    torch.manual_seed(0)
    model = tiny("llama").train()
    for layer in model.model.layers:
        layer.mlp = RunningMean(layer.mlp, strength)
    return model


def rows_of(tokens):
    return [{"input_ids": ids, "labels": ids} for ids in tokens]


def one_batch(model, rows, budget=1024):
    (batch,) = lockstep.pack_step(rows, budget, model=model, share_prefixes=True)
    return batch


def assert_trains_like_each_alone(model, rows, budget=1024):
    kinds.backward_alone(kinds.Case(model, "", rows))
    want = gradient(model)
    model(**one_batch(model, rows, budget)).loss.backward()
    assert_same_gradient(gradient(model), want)


ROWS = rows_of(forked_rows((90, 7, 80, 21, 75, 38, 99, 5, 85), prefix=70))
MODEL = with_running_mean()


@settings(max_examples=15)
@given(seed=st.integers(0, 999), size=st.integers(1, 6))
def test_random_trees(seed, size):
    trees = make_trees(seed, 3, size, longest=60)
    assert_trains_like_each_alone(MODEL, rows_of([5, 6, *row["input_ids"]] for row in trees))


def test_a_mixer_is_found_before_it_has_any_effect():
    model = with_running_mean(strength=0.0)
    batch = one_batch(model, ROWS)
    assert batch["input_ids"].numel() == distinct_tokens(ROWS)
    for layer in model.model.layers:
        layer.mlp.strength.data.fill_(1)
    assert_trains_like_each_alone(model, ROWS, budget=distinct_tokens(ROWS))


def test_the_memory_of_a_mixer_does_not_grow_with_sharing():
    def saved_bytes(completions):
        rows = rows_of([*range(3, 150), token, 5] for token in range(completions))
        batch, sizes = one_batch(MODEL, rows, budget=200), []
        save = lambda tensor: sizes.append(tensor.nbytes) or tensor  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            MODEL(**batch)
        return sum(sizes)

    assert saved_bytes(16) < 2 * saved_bytes(2)


def wrap_layers(model, reentrant):
    impl = wrappers.CheckpointImpl.REENTRANT if reentrant else wrappers.CheckpointImpl.NO_REENTRANT
    for layer in model.model.layers:
        layer.mlp = wrappers.checkpoint_wrapper(layer.mlp, impl)


def enable(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("turn_on", [enable, wrap_layers])
def test_each_call_is_recomputed_in_its_own_layout(turn_on, reentrant, caplog):
    def summed(model):
        batches = [labelled(padded(forked_rows(seed=0), width=50)), labelled(padded([[3, 4, 5]]))]
        batches.append(labelled(padded(forked_rows((9, 30, 25, 11), seed=1), width=50)))
        sum(model(**batch).loss for batch in batches).backward()
        return gradient(model)

    model = with_running_mean()
    turn_on(model, reentrant)
    assert_same_gradient(summed(lockstep.pack_model(model)), summed(with_running_mean()))
    assert "unpacked" not in caplog.text


def test_a_checkpoint_that_would_lose_the_layout_is_an_error():
    model = with_running_mean()
    batch, layer = one_batch(model, ROWS), model.model.layers[0]
    forward = layer.forward
    layer.forward = lambda x, **rest: checkpoint(partial(forward, **rest), x, use_reentrant=True)
    with pytest.raises(RuntimeError, match=r"RunningMean is recomputed without.*\nhint"):
        model(**batch).loss.backward()


@pytest.mark.parametrize("kind", ["alibi", "hybrid"])
def test_an_interrupt_inside_a_mixer_leaves_later_calls_alone(kind):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, plain = (kinds.make(kind).model for _ in range(2))
    batch = one_batch(model, ROWS)
    inner = next(m for m in model.modules() if isinstance(m, nn.Linear))
    with inner.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**batch)
    ordinary = labelled(padded(forked_rows()))
    assert_same(results(model, ordinary), results(plain, ordinary), tolerance=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_the_model_keeps_its_mixers(duplicate):
    model, batch = lockstep.pack_model(with_running_mean()), labelled(padded(forked_rows()))
    want = results(model, batch)
    got = results(duplicate(model), batch)
    assert_same(got, results(with_running_mean(), batch))
    assert got[3] == want[3] < batch["attention_mask"].sum()


@pytest.mark.parametrize("kept", [["position_ids"], ["position_ids", "cu_seq_lens_q", "seq_idx"]])
@pytest.mark.parametrize("kind", ["alibi", "hybrid"])
def test_a_batch_that_has_lost_keys_is_still_kept_apart(kind, kept):
    model = kinds.make(kind).model
    (batch,) = lockstep.pack_step(ROWS[:3], 256, model=model)
    logits = model(**{name: batch[name] for name in ("input_ids", *kept)}).logits
    torch.testing.assert_close(logits, model(**batch).logits)
    with pytest.raises(ValueError, match=r"only without a cache.*\nhint"):
        model(**batch | {"use_cache": True})


def test_a_second_search_disturbs_no_other_thread():
    model, others = kinds.make("hybrid").model, []
    batch = one_batch(model, ROWS)
    want = model(**batch).loss

    def call_from_another_thread(*_):
        if threading.current_thread() is threading.main_thread() and len(others) < 8:
            with ThreadPoolExecutor(1) as pool:
                others.append(pool.submit(lambda: model(**batch).loss).result())

    model.model.layers[1].register_forward_pre_hook(call_from_another_thread)
    lockstep.pack_model(model.eval())(**labelled(padded(forked_rows())))
    assert others == [want] * 8
