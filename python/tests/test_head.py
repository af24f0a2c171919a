"""The head scores labels in tiles, and gives what the whole logits would give."""

import copy
import io
import itertools

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

import kinds
import lockstep
from forked import fork
from lockstep._model.head import hooks, score_targets, tiles
from support import make_model

VOCABULARY, TILE, TOKENS = 211, 64, 3 * 60
FIELDS = "entropy", "is_top1", "mean_logits", "log_sum_sq_probs"


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(hooks, "_FEWEST_ON_CPU", 1)
    monkeypatch.setattr(tiles, "_CPU_TILE", (1, TILE))


class Watch(TorchDispatchMode):
    """Counts the tokens of the largest logits, and of the matrix products with the vocabulary."""

    def __init__(self):
        super().__init__()
        self.most_tokens = self.multiplied = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.shape[-1:] == (VOCABULARY,) and result.is_cpu:
            self.most_tokens = max(self.most_tokens, result.numel() // VOCABULARY)
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            (rows, inner), (_, columns) = args[-2].shape, args[-1].shape
            if VOCABULARY in (rows, inner, columns):
                self.multiplied += rows * inner * columns // (VOCABULARY * 32)
        return result


def with_lora(model, **options):
    import peft

    config = peft.LoraConfig(init_lora_weights=False, **{"target_modules": ["lm_head"]} | options)
    return peft.get_peft_model(model, config)


def with_padded_vocabulary(model):
    model.lm_head = torch.nn.Linear(32, VOCABULARY + 13, bias=False)
    model.lm_head.register_forward_hook(lambda module, args, logits: logits[..., :VOCABULARY])
    return model


def with_unknown_operation(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * logits.sigmoid())
    return model


class Quantized(torch.nn.Module):
    """A head with integer weights and trained scales."""

    def __init__(self):
        super().__init__()
        codes = torch.randint(-99, 99, (VOCABULARY, 32), dtype=torch.int8)
        self.codes = torch.nn.Parameter(codes, requires_grad=False)
        self.scales = torch.nn.Parameter(torch.full((VOCABULARY, 1), 0.004))

    def forward(self, states):
        return states @ (self.codes * self.scales).t()


class ThroughFunction(torch.nn.Linear):
    """A frozen head whose product is inside an autograd function, as in bitsandbytes."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, states, weight):
            ctx.weight = weight
            return torch.nn.functional.linear(states, weight)

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.weight, None

    def forward(self, states):
        return self.Product.apply(states, self.weight)


def with_head(model, head):
    model.lm_head = head(model.lm_head)
    return model


def model_of(family="llama", **options):
    return make_model(family, **{"vocab_size": VOCABULARY, "initializer_range": 0.2} | options)


MODELS = {
    "plain": model_of,
    "tied": lambda: model_of(tie_word_embeddings=True),
    "capped": lambda: model_of("gemma2", final_logit_softcapping=2.0),
    "multiplied": lambda: model_of("cohere", logit_scale=0.3),
    "divided": lambda: model_of("granite", logits_scaling=3.0),
    "bias": lambda: with_head(model_of(), lambda _: torch.nn.Linear(32, VOCABULARY)),
    "padded": lambda: with_padded_vocabulary(model_of()),
    "frozen": lambda: with_lora(model_of(), target_modules=["q_proj"]),
    "lora": lambda: with_lora(model_of()),
    "dora": lambda: with_lora(model_of(), use_dora=True),
    "quantized": lambda: with_head(MODELS["capped"](), lambda _: Quantized()),
    "checkpointed": lambda: with_head(model_of(), checkpoint_wrapper),
    "function": lambda: with_head(
        model_of(), lambda _: ThroughFunction(32, VOCABULARY).requires_grad_(False)
    ),
    "unknown": lambda: with_unknown_operation(model_of()),
}
UNTILED = "dora", "function", "unknown"


def make_batch():
    ids = torch.randint(VOCABULARY, (3, TOKENS // 3), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[:, :7] = -100
    return {"input_ids": ids, "labels": labels}


def gradient_of(model, loss, **options):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([g.flatten().float() for g in torch.autograd.grad(loss, weights, **options)])


def assert_close(got, want, tolerance=1e-5):
    assert got.shape == want.shape
    assert (got - want).norm() <= tolerance * want.norm()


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


def packed_and_plain(name="capped"):
    plain = MODELS[name]()
    return lockstep.pack_model(copy.deepcopy(plain)), plain


def shifted_loss(logits, labels, **options):
    logits = logits[..., :-1, :].contiguous().float()
    return cross_entropy(logits.view(-1, logits.size(-1)), labels[:, 1:].reshape(-1), **options)


def masked_loss(logits, labels):
    is_label = labels[:, 1:] != -100
    return cross_entropy(logits[:, :-1][is_label] / 2, labels[:, 1:][is_label], reduction="sum")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.view_as(values)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class DoubleStraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def with_hook(logits, labels):
    view = logits[:, :-1]
    view.register_hook(lambda gradient: gradient.clamp(min=-1e-3))
    return cross_entropy(view.flatten(0, 1), labels[:, 1:].flatten())


def changed_in_place(logits, labels):
    view, earlier = logits[:, :-1], logits * 2
    logits.div_(3)
    view[..., :5] = -9
    return view.sin().mean() + shifted_loss(earlier, labels) + Reverse.apply(logits).cos().sum()


def read_without_gradient_first(logits, labels):
    with torch.inference_mode():
        best = logits.argmax(-1)
    return shifted_loss(logits, best.clone())


def through_a_leaf(logits, labels):
    leaf = logits.detach()
    leaf.requires_grad = True
    shifted_loss(leaf, labels).backward()
    return (logits * leaf.grad).sum()


TILED_LOSSES = {
    "in chunks": lambda logits, labels: sum(
        map(masked_loss, logits.chunk(3, 1), labels.split(20, 1))
    ),
    "by sample": lambda *both: sum(
        masked_loss(a[None], b[None]) ** 2 for a, b in zip(*both, strict=True)
    ),
    "shifted": shifted_loss,
    "masked": masked_loss,
    "by token": lambda *both: shifted_loss(*both, reduction="none").sqrt().nan_to_num().sum(),
    "by class": lambda logits, labels: cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]),
}
OTHER_LOSSES = {
    "smoothed": lambda *both: shifted_loss(*both, label_smoothing=0.1),
    "two and more": lambda *both: shifted_loss(*both) + masked_loss(*both) + both[0].sin().sum(),
    "more and two": lambda *both: both[0].sin().sum() + shifted_loss(*both) + masked_loss(*both),
    "both": lambda logits, labels: shifted_loss(logits, labels) + logits.logsumexp(-1).mean(),
    "reversed": lambda logits, labels: shifted_loss(Reverse.apply(logits), labels),
    "straight": lambda logits, labels: shifted_loss(DoubleStraightThrough.apply(logits), labels),
    "detached": lambda logits, labels: shifted_loss(logits + logits.detach(), labels),
    "one column": lambda logits, labels: logits[..., 3].sum() + logits[0, :, [1, 2]].sum(),
    "hook": with_hook,
    "split": lambda logits, _: (
        logits.split([9, 202], dim=-1)[1].sin().sum() + logits.unbind(2)[3].sum()
    ),
    "leaf": through_a_leaf,
    "in place": changed_in_place,
    "read first": read_without_gradient_first,
}


def test_an_autograd_function_that_would_miss_a_change_is_refused():
    batch, found = make_batch(), []
    for model in packed_and_plain():
        logits = model(**batch).logits
        logits[..., 0].zero_()
        with torch.no_grad():
            logits.argmax(-1)
        if not found:
            with pytest.raises(RuntimeError, match=r"miss that change\nhint: .*as_subclass"):
                Reverse.apply(logits)
        Reverse.apply(logits.as_subclass(torch.Tensor)).exp().mean().backward()
        found.append(model.lm_head.weight.grad)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", TILED_LOSSES | OTHER_LOSSES)
def test_a_loss_of_the_users_own(name):
    (model, plain), batch = packed_and_plain(), make_batch()
    loss = (TILED_LOSSES | OTHER_LOSSES)[name]
    with Watch() as watch:
        got = loss(model(batch["input_ids"]).logits, batch["labels"])
        gradient = gradient_of(model, got)
    assert name in OTHER_LOSSES or watch.most_tokens <= TILE
    assert_close(got, want := loss(plain(batch["input_ids"]).logits, batch["labels"]))
    assert_close(gradient, gradient_of(plain, want))


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: logits,
        lambda logits: logits.data,
        lambda logits: torch.from_numpy(logits.detach().numpy()),
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.stack(list(logits)),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: logits.as_subclass(torch.Tensor),
        saved_and_loaded,
    ],
)
def test_logits_are_those_from_before_the_optimizers_step(read):
    (model, plain), batch = packed_and_plain("tied"), make_batch()
    loss, logits = model(**batch, use_cache=False, return_dict=False)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert_close(read(logits), plain(**batch).logits)


def test_logits_from_inference_mode_can_be_read_inside_it_and_outside():
    (model, plain), batch = packed_and_plain(), make_batch()
    with torch.inference_mode():
        first, second = model(**batch).logits, model(**batch).logits
        assert_close(first.mul_(2), 2 * plain(**batch).logits)
    assert_close(second[:, 1:], plain(**batch).logits[:, 1:])


def test_the_gradient_of_the_logits_can_be_read_and_differentiated():
    batch, results = make_batch(), []
    for model in packed_and_plain():
        output, weight = model(**batch), model.model.norm.weight
        of_logits, of_weight = torch.autograd.grad(
            output.loss, [output.logits, weight], create_graph=True
        )
        (second,) = torch.autograd.grad(of_weight.square().sum(), weight, retain_graph=True)
        output.logits.retain_grad()
        output.loss.backward(retain_graph=True)
        output.loss.backward()
        results.append([of_logits, second, output.logits.grad, model.lm_head.weight.grad])
    for got, want in zip(*results, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(("loss", "products"), [("shifted", 4), ("smoothed", 3)])
def test_an_ignored_loss_soon_stops_costing_matrix_products(loss, products):
    (model, _), batch = packed_and_plain("plain"), make_batch()
    for _ in range(5):
        with Watch() as watch:
            (TILED_LOSSES | OTHER_LOSSES)[loss](model(**batch).logits, batch["labels"]).backward()
    assert watch.multiplied <= products * TOKENS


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


def test_a_compiled_model_and_a_compiled_loss():
    (model, plain), batch = packed_and_plain(), make_batch()

    def loss(model):
        output = model(**batch)
        return output.loss + output.logits.logsumexp(-1).mean()

    want = gradient_of(plain, loss(plain))
    assert_close(gradient_of(model, loss(torch.compile(model, backend="aot_eager"))), want)
    assert_close(gradient_of(model, torch.compile(loss, backend="aot_eager")(model)), want)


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
