"""pack_model on two real ranks, under DDP and FSDP, with and without an exchange of samples."""

import contextlib
import copy
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import kinds
import lockstep
from calls import assert_same, counting, forked_rows, labelled, padded
from calls import results as results_of
from forked import fork
from test_models import long_rope
from test_pack_model import with_a_hole
from trees import make_trees

LONG, SHORT = (60, 44, 52, 38, 57, 41), (9, 5, 30, 7)


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in *model.model.layers, model:
        fsdp.fully_shard(module, mesh=mesh)
    return model


def fsdp1(model):
    policy = fsdp.wrap.ModuleWrapPolicy({type(model.model.layers[0])})
    options = {"use_orig_params": True, "device_id": torch.device("cpu")}
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)


WRAPPERS = {"DDP": partial(DistributedDataParallel, find_unused_parameters=kinds.VERSION_4)}
if torch.__version__ >= "2.8":  # Older releases of FSDP need a GPU.
    WRAPPERS |= {"FSDP1": fsdp1, "FSDP2": fsdp2}
MODELS = {
    "llama": lambda: kinds.tiny("llama"),
    "router": lambda: kinds.make("router loss").model,
    "long rope": long_rope,
    "leaks": lambda: kinds.tiny("minimax", num_local_experts=2),
}


def batches_of(rank):
    """Return three batches. Rank 1 cannot pack its first, and gains nothing on its second."""
    rows = forked_rows(SHORT if rank else LONG, seed=rank)
    usual = labelled(padded(rows, "left" if rank else "right"))
    full = labelled(padded([rows[0]]))
    return [with_a_hole(usual) if rank else usual, full if rank else usual, usual]


def train(rank, wrapper, kind, pack):
    """Return each step's outputs and tokens, and the trained weights."""
    torch.manual_seed(0)
    inner = pack(MODELS[kind]().train())
    inner.gradient_checkpointing_enable({"use_reentrant": False})
    model, steps = WRAPPERS[wrapper](inner), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches_of(rank):
        with counting(inner) as tokens:
            output = model(**batch)
        logits = output.logits[batch["attention_mask"].bool()].detach()
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append((logits.tolist(), tokens[-1]))
    shards = (getattr(p, "to_local", p.detach)() for p in model.parameters())
    return steps, torch.cat([shard.flatten() for shard in shards]).tolist()


CASES = [(wrapper, kind) for wrapper in WRAPPERS for kind in ("llama", "leaks")]
CASES += [("DDP", "router"), ("DDP", "long rope")]


def every_case(rank):
    ways = {
        "plain": lambda model: model,
        "own": lockstep.pack_model,
        "exchange": lambda model: lockstep.pack_model(model, process_group=dist.group.WORLD),
    }
    return {(*case, way): train(rank, *case, pack) for case in CASES for way, pack in ways.items()}


@pytest.fixture(scope="module")
def results():
    return fork(2, every_case)


@pytest.mark.parametrize("way", ["own", "exchange"])
@pytest.mark.parametrize(("wrapper", "kind"), CASES)
def test_outputs_and_weights_are_the_plain_ones(results, wrapper, kind, way):
    for result in results:
        (got, weights), (want, plain) = (result[wrapper, kind, w] for w in (way, "plain"))
        torch.testing.assert_close(weights, plain, rtol=0, atol=2e-6)
        for (ours, _), (theirs, _) in zip(got, want, strict=True):
            torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs), rtol=0, atol=2e-5)


def last_tokens(results, *case):
    return [result[case][0][-1][1] for result in results]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_exchange_evens_out_the_work(results, wrapper):
    own, exchanged = (last_tokens(results, wrapper, "llama", way) for way in ("own", "exchange"))
    assert own[0] == sum(LONG) - 2 * 18
    assert own[0] > 4 * own[1]
    assert max(exchanged) < 1.25 * min(exchanged)
    assert sum(exchanged) < 1.15 * sum(own)


def test_samples_stay_where_their_frequencies_depend_on_their_batch(results):
    own, exchanged = (last_tokens(results, "DDP", "long rope", way) for way in ("own", "exchange"))
    assert own == exchanged


def random_trees(rank):
    """The ranks' rows come from the same trees. In the last call, all ranks have the same rows."""
    torch.manual_seed(0)
    plain, ranks, exchanges = kinds.tiny("mistral", sliding_window=9), dist.get_world_size(), 0
    model = lockstep.pack_model(copy.deepcopy(plain), process_group=dist.group.WORLD)
    for seed in range(16):
        rows = [[3, 4, *row["input_ids"]] for row in make_trees(seed, 2, 6, longest=40)]
        rows = [rows[:7], rows[7:8], rows[8:]][(rank + seed) % ranks if seed < 15 else 0]
        batch = labelled(padded(rows, "left" if seed % 2 else "right"))
        got, want = results_of(model, batch), results_of(plain, batch)
        for gradient in got[2], want[2]:
            dist.all_reduce(gradient)
        assert_same(got, want)
        exchanges += got[3] > want[3]
    return exchanges, got[3]


def test_random_trees_on_three_ranks():
    exchanges, tokens = zip(*fork(3, random_trees), strict=True)
    assert sum(exchanges) > 10
    assert len(set(tokens)) == 1


def tokens_with_adapters(rank):
    """Return the tokens computed while both ranks apply a LoRA, and while only rank 0 does."""
    torch.manual_seed(0)
    model = peft.get_peft_model(kinds.tiny("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    lockstep.pack_model(model, process_group=dist.group.WORLD)
    batch, computed = padded(forked_rows(SHORT if rank else LONG, seed=rank)), []
    for switch in contextlib.nullcontext, model.disable_adapter if rank else contextlib.nullcontext:
        with torch.no_grad(), switch(), counting(model) as tokens:
            model(**batch)
        computed.append(tokens[-1])
    return computed


def test_ranks_that_apply_different_adapters_keep_their_samples():
    (same, different), _ = fork(2, tokens_with_adapters)
    assert same < different == sum(LONG) - 2 * 18
