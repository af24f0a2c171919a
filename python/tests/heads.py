"""Models with many kinds of head, for the tests of scoring in tiles and of lazy logits."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

import lockstep
from lockstep._model.head import hooks, tiles
from support import make_model

VOCABULARY, TILE, TOKENS = 211, 64, 3 * 60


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


def packed_and_plain(name="capped"):
    plain = MODELS[name]()
    return lockstep.pack_model(copy.deepcopy(plain)), plain
