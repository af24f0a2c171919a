"""Real trainers sync into real inference models, on real ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from forked import fork
from lockstep import WeightSync, layouts
from support import VOCABULARY, make_model

TOKENS = torch.arange(24).view(2, 12) * 7 % VOCABULARY


def mesh_of(ranks, names=None):
    return DeviceMesh("cpu", ranks, mesh_dim_names=names)


def tensor_parallel(model, mesh):
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"):
        plan[f"model.layers.*.{name}_proj"] = ColwiseParallel()
    for name in ("self_attn.o", "mlp.down"):
        plan[f"model.layers.*.{name}_proj"] = RowwiseParallel()
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def fsdp(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def spoiled(model):
    for parameter in model.parameters():
        parameter.detach().fill_(torch.nan)
    return model


def train(model):
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5, foreach=False).step()
    model.zero_grad()


def gathered(model):
    state = model.state_dict()
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in state.items()}


def truth_from(trainer):
    """Return rank 0's weights on every rank, by way of PyTorch's own gather and broadcast."""
    truth = [gathered(trainer) if trainer else None]
    dist.broadcast_object_list(truth)
    return truth[0]


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    for name, tensor in got.items():
        expected = want[name].to(tensor.dtype).contiguous()
        assert torch.equal(tensor.contiguous().view(torch.uint8), expected.view(torch.uint8)), name


def loaded(weights, **settings):
    model = make_model(**settings)
    model.load_state_dict(weights)
    return model


def fsdp_to_tp(rank, trainer_ranks, engine_ranks):
    names = ("fsdp", "tp")[: torch.tensor(trainer_ranks).ndim]
    trainers, engines = mesh_of(trainer_ranks, names), mesh_of(engine_ranks, ("replica", "tp"))
    trainer = engine = None
    if trainers.get_coordinate() is not None:
        trainer = tensor_parallel(make_model(), trainers["tp"]) if "tp" in names else make_model()
        trainer = fsdp(trainer, trainers["fsdp"])
        sync = WeightSync(send=trainer.state_dict(), bucket_size="4KiB")
    else:
        engine = tensor_parallel(spoiled(make_model()), engines["tp"])
        sync = WeightSync(receive=engine.state_dict(), bucket_size="4KiB")

    logits = []
    for step in range(2):
        if trainer:
            train(trainer)
        sync.run(verify=step == 1)
        truth = truth_from(trainer)
        if engine:
            assert_same_bits(gathered(engine), truth)
            with torch.no_grad():
                logits.append(engine(TOKENS).logits)
                assert torch.equal(
                    logits[-1], tensor_parallel(loaded(truth), engines["tp"])(TOKENS).logits
                )
                torch.testing.assert_close(logits[-1], loaded(truth)(TOKENS).logits)
    assert not engine or not torch.equal(*logits)
    return sync.summary


@pytest.mark.parametrize(
    ("trainers", "engines"),
    [([0, 1], [[2, 3]]), ([0, 1, 2], [[3, 4], [5, 6]]), ([[0, 1], [2, 3]], [[4, 5]])],
    ids=["fsdp2-to-tp2", "uneven-to-two-replicas", "fsdp-with-tp"],
)
def test_fsdp_llama_syncs_into_a_tensor_parallel_one(trainers, engines):
    summary, *others = fork(engines[-1][-1] + 1, fsdp_to_tp, trainers, engines)
    assert all(other == summary for other in others)
    assert summary["busiest_bytes"] < 0.55 * summary["bytes"]
    assert summary["largest_bucket"] <= 4096


def rl_loop(rank):
    """Ranks 0 to 2 train, 3 and 4 generate in two dtypes, and 5 does neither."""
    trainers, trainer, engine = mesh_of([0, 1, 2]), None, None
    if rank < 3:
        trainer = fsdp(make_model(tie_word_embeddings=True), trainers)
        sync = WeightSync(send=trainer.state_dict())
    elif rank < 5:
        dtype = (torch.bfloat16, torch.float32)[rank - 3]
        engine = spoiled(make_model(tie_word_embeddings=True)).to(dtype)
        sync = WeightSync(receive=engine.state_dict())
    else:
        sync = WeightSync()
    for _ in range(3):
        sync.run()
        truth = truth_from(trainer)
        if engine:
            assert_same_bits(engine.state_dict(), truth)
            engine.generate(TOKENS, max_new_tokens=2)
        if trainer:
            train(trainer)

    # The state dict does not follow a cast, which no rank may miss.
    if trainer:
        trainer.to(torch.float64)
    with pytest.raises(RuntimeError, match="on rank 0: .*stale" if rank > 2 else "send= is stale"):
        sync.run()
    return sync.summary["bytes"]


def test_a_training_loop_sends_current_weights_and_tied_ones_once():
    parameters = make_model(tie_word_embeddings=True).num_parameters()
    assert fork(6, rl_loop) == [parameters * (2 + 4)] * 6


def colocated(rank):
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    mesh, settings = mesh_of([0, 1]), {"family": "phi3", "vocab_size": 98}
    trainer, engine = fsdp(make_model(**settings), mesh), spoiled(make_model(**settings))
    styles = {"gate_up_proj": "packed_colwise", "down_proj": "rowwise"}
    plan = {
        f"model.layers.{layer}.mlp.{module}{suffix}": style
        for layer in range(2)
        for module, style in styles.items()
        for suffix in (".weight", "")
    }
    apply_tensor_parallelism(engine, mesh, plan)
    assert engine.model.layers[0].mlp.gate_up_proj.weight.to_local().shape == (48, 32)

    sync = WeightSync(send=trainer, receive=engine, verify=True)
    train(trainer)
    sync.run()
    with torch.no_grad():
        torch.testing.assert_close(engine(TOKENS).logits, trainer(TOKENS).logits)


def test_ranks_both_train_and_generate_with_transformers_own_packed_tp():
    assert fork(2, colocated) == [None] * 2


def into_fsdp(rank):
    mesh = mesh_of([0, 1])
    trainer = fsdp(make_model(), mesh)
    for form in lambda model: model, lambda model: model.state_dict(), local_slices:
        reference = fsdp(make_model(), mesh)
        sync = WeightSync(send=trainer.state_dict(), receive=form(reference))
        for _ in range(3):
            train(trainer)
            sync.run()
            with torch.no_grad():
                assert torch.equal(reference(TOKENS).logits, trainer(TOKENS).logits)
    return rank


def local_slices(model):
    rank = dist.get_rank()
    return {
        name: layouts.Slice(p.to_local(), p.shape, [rank * -(-len(p) // 2)] + [0] * (p.ndim - 1))
        for name, p in model.state_dict().items()
    }


def test_an_fsdp_receiver_drops_the_weights_that_it_had_gathered():
    assert fork(2, into_fsdp) == [0, 1]
