"""Skipping the last layer's work for unread tokens changes neither outputs nor gradients."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.utils.flop_counter import FlopCounterMode

import kinds
import lockstep
from calls import counting, forked_rows, labelled, padded
from forked import fork
from lockstep._model.skipping import only_at
from test_pack_model import with_a_hole
from test_pack_model_on_ranks import WRAPPERS
from test_weightsync_zero import needs_deepspeed, under_zero3

MODELS = {
    **{kind: lambda kind=kind: kinds.make(kind).model for kind in ("llama", "lora", "sinks")},
    "window": lambda: kinds.tiny("gemma3_text", sliding_window=16),
    "parallel residual": lambda: kinds.tiny("gpt_neox"),
    "experts": lambda: kinds.tiny("mixtral", num_local_experts=8),
    "shared keys": lambda: kinds.tiny(
        "gemma4_text",
        num_kv_shared_layers=1,
        layer_types=["full_attention"] * 2,
        global_head_dim=8,
        vocab_size_per_layer_input=200,
        hidden_size_per_layer_input=4,
    ),
}


def rows_of(seed=0):
    """Return rows that share a prefix. Only a few spans of each have labels."""
    return [
        {"input_ids": ids, "labels": [t if i % 16 > 11 else -100 for i, t in enumerate(ids)]}
        for ids in forked_rows(seed=seed)
    ]


def prepared(kind="llama", share_prefixes=True):
    torch.manual_seed(0)
    model = MODELS[kind]().train()
    options = {"share_prefixes": True, "group_size": 6} if share_prefixes else {}
    (batch,) = lockstep.pack_step(rows_of(), 256, model=model, **options)
    places = lockstep.Targets(batch).places
    return model, {name: value for name, value in batch.items() if name != "labels"}, places


def logits_at(model, batch, places, skips=True, **options):
    with only_at(model, places) if skips else contextlib.nullcontext():
        logits = model(**batch, **options).logits.flatten(0, 1)
    assert logits.isfinite().all()
    return logits[places]


def results(model, batch, places, skips=True):
    logits = logits_at(model, batch, places, skips)
    logits.sin().sum().backward()
    has_gradient = torch.tensor([p.grad is not None for p in model.parameters()])
    return logits.detach(), kinds.gradient(model), has_gradient


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)


def work(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return counter.get_total_flops()


@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_the_chosen_tokens_get_the_same_results_for_less_work(kind, share_prefixes):
    call = prepared(kind, share_prefixes)
    assert_close(results(*call), results(*call, skips=False))
    has_expert_modules = kinds.VERSION_4 and kind == "experts"  # Some would get no gradient.
    assert (work(logits_at, *call) < work(logits_at, *call, skips=False)) != has_expert_modules


@pytest.mark.parametrize("kind", ["llama", "experts"])
@pytest.mark.parametrize("places", [[], [5, 5]])
def test_every_weight_gets_a_gradient_however_few_tokens_are_chosen(kind, places):
    model, batch, _ = prepared(kind)
    call = model, batch, torch.tensor(places, dtype=torch.long)
    assert_close(results(*call), results(*call, skips=False))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_is_recomputed_with_its_own_choice_on_any_thread(reentrant):
    model, batch, places = prepared()
    choices = places, places[::3]
    sum(logits_at(model, batch, each, skips=False).sum() for each in choices).backward()
    want = kinds.gradient(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = sum(logits_at(model, batch, each).sum() for each in choices)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    assert_close(kinds.gradient(model), want)
    model.eval()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert compiled(input_ids=batch["input_ids"], use_cache=False).logits.isfinite().all()


@pytest.mark.parametrize("option", ["output_hidden_states", "output_router_logits"])
def test_nothing_is_skipped_if_other_outputs_are_returned(option):
    call = prepared("experts")
    assert work(logits_at, *call, **{option: True}) == work(logits_at, *call, skips=False)


def test_a_model_whose_last_modules_mix_tokens_skips_nothing():
    model, batch, places = prepared()
    model.model.norm.register_forward_hook(lambda _, __, states: states + states.roll(1, 1) / 8)
    call = model, batch, places
    assert_close(results(*call), results(*call, skips=False))


def test_a_model_that_has_grown_is_checked_again():
    call = model, *_ = prepared()
    results(*call)
    model.model.layers.append(copy.deepcopy(model.model.layers[-1]))
    model.config.num_hidden_layers += 1
    assert_close(results(*call), results(*call, skips=False))


def test_other_calls_are_undisturbed_by_a_call_that_overlaps_or_is_interrupted():
    model, batch, places = prepared()
    everything = torch.arange(batch["input_ids"].shape[1])
    want = logits_at(model, batch, everything, skips=False)
    logits_at(model, batch, places)
    both, last = threading.Barrier(2, timeout=60), model.model.layers[-1].mlp.down_proj

    def wait(*_):
        both.wait()

    with last.register_forward_hook(wait), ThreadPoolExecutor(2) as pool:
        skipping = pool.submit(logits_at, model, batch, places)
        whole = pool.submit(logits_at, model, batch, everything, skips=False)
        assert_close((skipping.result(), whole.result()), (want[places], want))

    def interrupt(*_):
        raise KeyboardInterrupt

    with last.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        logits_at(model, batch, places)
    assert_close(logits_at(model, batch, everything, skips=False), want)


def tensor_parallel(model):
    mesh = init_device_mesh("cpu", (2,))
    columns = dict.fromkeys(
        ("*.[qkv]_proj", "*.gate_proj", "*.up_proj"), parallel.ColwiseParallel()
    )
    rows = dict.fromkeys(("*.o_proj", "*.down_proj"), parallel.RowwiseParallel())
    for layer in model.model.layers:
        parallel.parallelize_module(layer, mesh, columns | rows)
    return model


def on_a_rank(rank, cases):
    """Rank 1 reads all tokens in its first call, and none in its second."""
    found = {}
    for name, (inner, batch, places) in cases.items():
        choices = [torch.arange(batch["input_ids"].shape[1]), places[:0]]
        choices = choices if rank and name in WRAPPERS else [places, places]
        for skips in False, True:
            twin = copy.deepcopy(inner)
            twin.gradient_checkpointing_enable({"use_reentrant": False})
            model, tokens = WRAPPERS.get(name, tensor_parallel)(twin), []
            last = [m for m in twin.modules() if type(m).__name__ == "LlamaMLP"][-1].act_fn
            last.register_forward_hook(lambda _, __, out, seen=tokens: seen.append(out.shape[1]))
            for chosen in choices:
                logits_at(model, batch, chosen, skips).sum().backward()
            shards = [getattr(p.grad, "to_local", lambda p=p: p.grad)() for p in model.parameters()]
            gradient = torch.cat([shard.flatten() for shard in shards if shard is not None])
            found[name, skips] = gradient.tolist(), tokens[-1]
    return found


def test_ranks_that_choose_differently_stay_together():
    names = [*WRAPPERS, "tensor parallel"]
    for found in fork(2, on_a_rank, dict.fromkeys(names, prepared())):
        for name in names:
            (got, fewer), (want, tokens) = found[name, True], found[name, False]
            assert_close(torch.tensor(got), torch.tensor(want))
            assert fewer < tokens / 2


def under_zero3_on_a_rank(rank, model, batch, places):
    """Rank 1 reads all tokens, and so skips nothing. Both must gather weights in the same order."""
    losses = []
    for skips in False, True:
        inner = copy.deepcopy(model)
        inner.gradient_checkpointing_enable({"use_reentrant": False})
        engine = under_zero3(inner)
        chosen = torch.arange(batch["input_ids"].shape[1]) if rank else places
        for _ in range(3):
            engine.backward(loss := logits_at(engine, batch, chosen, skips).sin().mean())
            engine.step()
        losses.append(loss.item())
    return losses


@needs_deepspeed
def test_zero3_recomputes_a_layer_that_only_one_rank_skips():
    for want, got in fork(2, under_zero3_on_a_rank, *prepared()):
        assert got == pytest.approx(want, abs=1e-6)


def add_fused_head(model):
    utils = pytest.importorskip("trl.trainer.utils")
    if not hasattr(utils, "add_fused_lm_head"):
        pytest.skip("this TRL has no fused head")
    utils.add_fused_lm_head(model)


def fused_on_a_rank(rank):
    """Rank 1 cannot pack its batch, and must still take part in the other rank's checks."""
    batch, losses = labelled(padded(forked_rows())), []
    batch["labels"][:, :20] = -100
    for pack in lambda model: model, lockstep.pack_model:
        torch.manual_seed(0)
        add_fused_head(inner := kinds.tiny("llama").train())
        model = WRAPPERS["FSDP2"](pack(inner))
        loss = model(**(with_a_hole(batch) if rank else batch), fused_lm_head=True).loss
        loss.backward()
        losses.append([loss.item(), *kinds.gradient(model).tolist()])
    return losses


@pytest.mark.skipif("FSDP2" not in WRAPPERS, reason="FSDP needs a GPU")
def test_the_fused_head_skips_under_fsdp_if_only_one_rank_packs():
    add_fused_head(kinds.tiny("llama"))
    for want, got in fork(2, fused_on_a_rank):
        torch.testing.assert_close(torch.tensor(got), torch.tensor(want))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["llama", "lora", "experts"])
def test_pack_model_computes_only_what_the_fused_head_reads(kind, side):
    torch.manual_seed(0)
    model = MODELS[kind]().train()
    add_fused_head(model.get_base_model() if kind == "lora" else model)
    batch = labelled(padded(forked_rows(prefix=0), side))
    positions = batch["attention_mask"].cumsum(1)
    batch["labels"][(positions < 10) | (positions > 15)] = -100
    batch |= {"fused_lm_head": True} | ({"output_router_logits": True} if kind == "experts" else {})

    def scores():
        with counting(model) as tokens:
            output = model(**batch)
        output.loss.backward()
        return output.log_probs, output.loss, kinds.gradient(model), tokens[-1]

    *want, _ = scores()
    lockstep.pack_model(model)
    *got, tokens = scores()
    torch.testing.assert_close(got, want)
    assert (tokens > 150) if kind == "experts" else (tokens < 80)
    if kind == "llama":
        last, seen = model.model.layers[-1].mlp.act_fn, []
        last.register_forward_hook(lambda _, __, output: seen.append(output.shape[1]))
        scores()
        assert seen == [(batch["labels"] != -100).sum()]
