"""The head scores labels in tiles, and gives what the whole logits would give."""

import copy
import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import kinds
import lockstep
from forked import fork
from heads import (
    MODELS,
    TILE,
    TOKENS,
    VOCABULARY,
    Watch,
    assert_close,
    gradient_of,
    make_batch,
    model_of,
    packed_and_plain,
    small_tiles,  # noqa: F401
)
from lockstep._model.head import hooks, score_targets, tiles
from support import make_model

FIELDS = "entropy", "is_top1", "mean_logits", "log_sum_sq_probs"
UNTILED = "dora", "function", "unknown"


def plain_scores(model, batch, temperature=1.0):
    is_label = batch["labels"][:, 1:] != -100
    logits = model(input_ids=batch["input_ids"]).logits[:, :-1][is_label].float() / temperature
    labels, distribution = (
        batch["labels"][:, 1:][is_label],
        torch.distributions.Categorical(logits=logits, validate_args=False),
    )
    return {
        "log_probs": distribution.log_prob(labels),
        "entropy": distribution.entropy(),
        "is_top1": (logits.argmax(-1) == labels).float(),
        "mean_logits": logits.mean(-1),
        "log_sum_sq_probs": distribution.probs.square().sum(-1).log(),
    }


def tiled_scores(model, batch, **options):
    inputs = {"input_ids": batch["input_ids"]}
    return score_targets(model, inputs, lockstep.Targets(batch), **options)[0]


WEIGHTS = torch.arange(3 * 53).cos()


@pytest.mark.parametrize("name", MODELS)
def test_scores_and_gradients_equal_those_of_the_whole_logits(name):
    model, batch = MODELS[name](), make_batch()
    want = plain_scores(model, batch, 0.7)
    losses = [
        lambda scores: 3 * (scores["log_probs"] * WEIGHTS).sum(),  # as expected
        lambda scores: scores["log_probs"].exp().sum(),
        lambda scores: (scores["log_probs"] * WEIGHTS - scores["entropy"]).sum(),
    ]
    for loss in losses:
        with Watch() as watch:
            options = {"temperature": 0.7, "fields": FIELDS, "expected_gradient": WEIGHTS}
            got = tiled_scores(model, batch, **options)
            gradient = gradient_of(model, loss(got))
        assert name in UNTILED or watch.most_tokens <= TILE
        assert got.keys() == want.keys()
        for field in got:
            assert_close(got[field], want[field])
        assert_close(gradient, gradient_of(model, loss(want), retain_graph=True))


@pytest.mark.parametrize(
    ("name", "expected", "products"),
    [("plain", WEIGHTS, 3), ("capped", WEIGHTS, 3), ("plain", None, 4), ("frozen", None, 2)],
)
def test_an_expected_gradient_saves_a_matrix_product(name, expected, products):
    model = MODELS[name]()
    with Watch() as watch:
        scores = tiled_scores(model, make_batch(), fields=FIELDS, expected_gradient=expected)
        (scores["log_probs"] * WEIGHTS / 7).sum().backward()
    assert watch.multiplied == products * len(WEIGHTS)


@pytest.mark.parametrize("name", ["plain", "capped", "lora"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_low_precision_is_as_close_as_with_the_whole_logits(name, dtype, autocast):
    model, batch = MODELS[name]().to(torch.float32 if autocast else dtype), make_batch()
    with torch.autocast("cpu", dtype, autocast):
        want = plain_scores(model, batch)["log_probs"]
        got = tiled_scores(model, batch, expected_gradient=WEIGHTS * 1e-9)["log_probs"]
    assert_close(got, want, 1e-4)
    gradients = (gradient_of(model, (each * WEIGHTS).sum()) for each in (got, want))
    assert_close(*gradients, 2 * torch.finfo(dtype).eps)


def test_the_first_of_equal_logits_is_the_top_one():
    model, batch = model_of(), make_batch()
    torch.nn.init.zeros_(model.lm_head.weight)
    batch["labels"][:, 7::2] = 0
    scores = tiled_scores(model, batch, fields=["is_top1"])
    assert torch.equal(scores["is_top1"], (lockstep.Targets(batch).labels == 0).float())


def test_a_batch_without_targets_gives_every_weight_a_gradient_of_zero():
    model, batch = model_of(), make_batch()
    batch["labels"][:] = -100
    scores = tiled_scores(model, batch, fields=FIELDS, expected_gradient=torch.ones(0))
    assert not gradient_of(model, scores["log_probs"].sum()).any()


def loader_batch(model, **options):
    """Return the samples of ``make_batch`` as the loader's batch, and a plain copy of the model."""
    plain, batch = copy.deepcopy(model), make_batch()
    batch["input_ids"][:, :7] = batch["input_ids"][0, :7]
    rows = [{name: batch[name][i].tolist() for name in batch} for i in range(3)]
    (ours,) = lockstep.PackedLoader(rows, TOKENS, model=model, **options)
    return ours, plain, batch


@pytest.mark.parametrize("name", ["tied", "capped", "lora"])
@pytest.mark.parametrize(
    "options", [{}, {"layout": "padded"}, {"group_size": 3, "share_prefixes": True}], ids=str
)
def test_the_loaders_loss_holds_one_tile(name, options):
    model = MODELS[name]()
    ours, plain, batch = loader_batch(model, **options)
    with Watch() as watch:
        gradient = gradient_of(model, loss := model(**ours).loss)
    assert watch.most_tokens <= TILE
    assert name == "lora" or watch.multiplied == 3 * len(WEIGHTS)
    assert_close(loss, want := plain(**batch).loss)
    assert_close(gradient, gradient_of(plain, want))


def test_a_model_that_cannot_be_packed_holds_one_tile_too():
    plain, batch = make_model("mamba", vocab_size=VOCABULARY, num_hidden_layers=1), make_batch()
    model = lockstep.pack_model(copy.deepcopy(plain))
    with Watch() as watch:
        gradient = gradient_of(model, model(**batch).loss)
    assert watch.most_tokens <= TILE
    assert_close(gradient, gradient_of(plain, plain(**batch).loss))


def test_evaluation_holds_one_tile(tmp_path):
    from transformers import Trainer, TrainingArguments

    batch, losses = make_batch(), []
    rows = [{name: batch[name][i] for name in batch} for i in range(3)]
    for model in reversed(packed_and_plain()):
        args = TrainingArguments(tmp_path, use_cpu=True, bf16=True, report_to=[], disable_tqdm=True)
        with Watch() as watch:
            losses.append(Trainer(model, args).evaluate(rows)["eval_loss"])
    assert watch.most_tokens <= TILE
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


def test_statistics_are_differentiable_even_with_weights_of_their_own():
    model, batch = model_of("gemma2", final_logit_softcapping=2.0), make_batch()
    is_label = batch["labels"] != -100
    for scale in torch.tensor(2.0), model.model.norm.weight[0] + 2:

        def statistics(logits, scale=scale):
            return (logits * scale).logsumexp(-1)

        with Watch() as watch:
            _, got = lockstep.log_probs(model, batch, statistics=statistics)
            gradient = gradient_of(model, got.square().sum(), retain_graph=True)
        assert scale.requires_grad or watch.most_tokens <= TILE
        want = statistics(model(batch["input_ids"]).logits[:, :-1][is_label[:, 1:]])
        assert_close(got[is_label], want)
        assert_close(gradient, gradient_of(model, want.square().sum()))


@pytest.mark.skipif(kinds.VERSION_4, reason="offload_pretrained needs transformers 5")
@pytest.mark.parametrize("autocast", [False, True])
def test_an_offloaded_head_gives_the_same_bits(tmp_path, autocast):
    plain, batch, results = MODELS["capped"]().eval(), make_batch(), []
    plain.save_pretrained(tmp_path)
    for model in plain, lockstep.offload_pretrained(tmp_path, budget="1MiB"):
        with torch.inference_mode(), torch.autocast("cpu", enabled=autocast), Watch() as watch:
            scores, output = lockstep.log_probs(model, batch), lockstep.pack_model(model)(**batch)
        assert watch.most_tokens <= TILE
        results.append([scores, output.loss, output.logits])
    assert all(map(torch.equal, *results))


def with_parallel_head(rank):
    plain, batch = model_of(vocab_size=VOCABULARY + 1), make_batch()
    model, mesh = copy.deepcopy(plain), init_device_mesh("cpu", (2,))
    parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))
    tokens = []
    model.lm_head.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1]))
    for each, scores in (model, tiled_scores), (plain, plain_scores):
        scores(each, batch)["log_probs"].exp().sum().backward()
    assert_close(kinds.gradient(model), kinds.gradient(plain))
    return max(tokens)


def on_two_ranks(rank, wrapper):
    hooks._FEWEST_ON_CPU, tiles._CPU_TILE = 1, (1, TILE)
    errors = {}
    for name, way in itertools.product(["tied", "capped", "lora"], ["loss", "read", "scores"]):
        (model, plain), batches = packed_and_plain(name), [make_batch(), make_batch()]
        batches[1]["labels"][:, 0 if way == "scores" else 12 :] = -100

        def loss(model, batch, way=way, plain=plain):
            if way == "scores":
                return (plain_scores if model is plain else tiled_scores)(model, batch), None
            output = model(**batch)
            return output.loss + (output.logits.square().mean() if way == "read" else 0), output

        wrapped = wrapper(model)
        total, output = loss(wrapped, batches[rank])
        (total["log_probs"].sum() if way == "scores" else total).backward()
        for batch in batches:
            total, _ = loss(plain, batch)
            ((total["log_probs"].sum() if way == "scores" else total) / 2).backward()
        got, want = kinds.gradient(model), kinds.gradient(plain)
        errors[name, way] = float((got - want).norm() / want.norm())
        if output and rank == 0:  # Reading the logits must not need the other rank.
            assert_close(output.logits, plain(**batches[0]).logits)
    return errors


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    head = [] if model.config.tie_word_embeddings else [model.lm_head]
    for module in *head, model:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


def in_every_way(rank):
    wrappers = [ddp] if torch.__version__ < "2.8" else [ddp, fsdp]  # Older FSDP2 needs a GPU.
    errors = {wrapper.__name__: on_two_ranks(rank, wrapper) for wrapper in wrappers}
    return errors, with_parallel_head(rank)


def test_ranks_with_different_numbers_of_tiles_and_a_tensor_parallel_head():
    for errors, most_tokens in fork(2, in_every_way):
        assert all(error < 1e-5 for each in errors.values() for error in each.values()), errors
        assert most_tokens == TILE
