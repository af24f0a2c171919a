"""The head scores labels in tiles, and gives what the whole logits would give."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lockstep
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


def with_bias(model):
    model.lm_head = torch.nn.Linear(32, VOCABULARY)
    return model


def with_padded_vocabulary(model):
    model.lm_head = torch.nn.Linear(32, VOCABULARY + 13, bias=False)
    model.lm_head.register_forward_hook(lambda module, args, logits: logits[..., :VOCABULARY])
    return model


def with_unknown_operation(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * logits.sigmoid())
    return model


def model_of(family="llama", **options):
    return make_model(family, **{"vocab_size": VOCABULARY, "initializer_range": 0.2} | options)


MODELS = {
    "plain": model_of,
    "tied": lambda: model_of(tie_word_embeddings=True),
    "capped": lambda: model_of("gemma2", final_logit_softcapping=2.0),
    "multiplied": lambda: model_of("cohere", logit_scale=0.3),
    "divided": lambda: model_of("granite", logits_scaling=3.0),
    "bias": lambda: with_bias(model_of()),
    "padded": lambda: with_padded_vocabulary(model_of()),
    "frozen": lambda: with_lora(model_of(), target_modules=["q_proj"]),
    "lora": lambda: with_lora(model_of()),
    "dora": lambda: with_lora(model_of(), use_dora=True),
    "unknown": lambda: with_unknown_operation(model_of()),
}
UNTILED = "dora", "unknown"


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
        torch.distributions.Categorical(logits=logits),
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
