"""Recurrent layers, random trees of segments, and what each sample gives alone."""

import itertools
import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
import transformers

from lockstep._data.plans.placement import NO_FILLER, Sample, place
from lockstep._model.attention.masks import PackedRow
from lockstep._model.bounds import SampleBounds
from lockstep._model.scans import following
from support import make_model

WIDTH = 32  # of make_model
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
STATE = {"state_size": 8, "num_heads": 4, "n_groups": 2, "chunk_size": 16}
FAMILIES = {
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 8},
    "olmo_hybrid": DELTA,
    "kimi_linear": EXPERTS
    | {"layer_types": DELTA["layer_types"], "linear_head_dim": 8, "linear_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": STATE,
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 64},
    "granitemoehybrid": MAMBA2 | {"layer_types": ["mamba", "attention"], "num_local_experts": 0},
    "nemotron_h": {"hybrid_override_pattern": "M*", "mamba_num_heads": 4, "mamba_head_dim": 16}
    | {"ssm_state_size": 8, "n_groups": 2, "chunk_size": 16},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 8, "chunk_size": 16},
    "mamba": {"state_size": 4},
    "jamba": {
        "mamba_d_state": 4,
        "num_experts": 1,
        "use_mamba_kernels": False,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
    },
}


def can_follow(family):
    """Say whether transformers has a family, with its scan in a function of its own."""
    old = transformers.__version__.startswith("4.")
    return family in ("qwen3_next", "lfm2") if old else family in transformers.CONFIG_MAPPING


def make_layer(family, **overrides):
    """Return a family's recurrent layer, with weights under which a state is long remembered."""
    model = make_model(family, **FAMILIES[family] | overrides)
    layer = next(
        module
        for module in model.modules()
        if any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    )
    for name, parameter in layer.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(parameter, -5, 0)
        elif parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
        else:
            torch.nn.init.uniform_(parameter, 0.5, 1)
    return layer


@dataclass
class Tree:
    """Samples as lists of token numbers, where equal numbers are shared, and each rank's plan."""

    samples: list
    batches: list

    @classmethod
    def draw(cls, seed, samples=6, longest=90, ranks=1, share=0.85, deep=False):
        """Branch anywhere, cut anywhere, and put the segments in any order on any rank."""
        draw, tree, used = random.Random(seed), cls([], [[] for _ in range(ranks)]), 0
        for number in range(samples + ranks):
            earlier = tree.samples[-1] if number > ranks and draw.random() < share else []
            shared = max(len(earlier) - 1, 0) if deep else draw.randint(0, len(earlier))
            added = draw.choice([1, 2, 3, draw.randint(1, longest), draw.randint(1, longest)])
            tree.samples.append(earlier[:shared] + list(range(used, used + added)))
            used += added
            stop = shared + added
            cuts = [draw.randint(shared, stop) for _ in range(2 * (number >= ranks and share > 0))]
            cuts = sorted({shared, stop, *cuts})
            for start, end in itertools.pairwise(cuts):
                rank = number if number < ranks else draw.randrange(ranks)
                tree.batches[rank].append((Sample(NO_FILLER, 0, number), start, end))
        for batch in tree.batches if seed % 2 else ():
            draw.shuffle(batch)
        return tree

    def tokens(self, rank=0):
        return [t for sample, a, b in self.batches[rank] for t in self.samples[sample.row][a:b]]

    def row(self, rank=0, padding=0):
        _, placement = place(self.batches, rank)
        if placement is None:
            lengths = [stop - start for _, start, stop in self.batches[rank]]
            return PackedRow(SampleBounds.from_lengths(lengths), "sdpa", padding)
        if placement.segments.exchanges:
            placement.segments.connect(dist.group.WORLD)
        return PackedRow(placement.segments, "sdpa", padding)

    def random_states(self, layer, seed):
        """Return a vector of the layer's width for each token."""
        weight = next(m for m in layer.modules() if isinstance(m, torch.nn.Linear)).weight
        shape = self.samples[-1][-1] + 1, WIDTH
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(weight)


def call_following(layer, row, hidden):
    with following(layer, row):
        return layer(hidden[None])[0]


def results(layer, tree, outputs_of):
    """Return every token's output, and the gradients of the inputs and weights for some loss."""
    layer.zero_grad()
    inputs = tree.random_states(layer, 0).requires_grad_()
    tokens, computed = outputs_of(inputs)
    (computed * tree.random_states(layer, 1)[tokens]).sum().backward()
    outputs = torch.zeros_like(inputs)
    outputs[tokens] = computed.detach().to(outputs)
    weights = {name: p.grad for name, p in layer.named_parameters() if p.grad is not None}
    return {"outputs": outputs, "inputs": inputs.grad, **weights}


def alone(layer, tree):
    def outputs_of(inputs):
        tokens, outputs = [], []
        for sample in tree.samples:
            new = [token for token in sample if token >= len(tokens)]
            outputs.append(layer(inputs[sample][None])[0, -len(new) :])
            tokens += new
        return tokens, torch.cat(outputs)

    return results(layer, tree, outputs_of)


def packed(layer, tree, rank=0, padding=0, call=call_following):
    def outputs_of(inputs):
        tokens = tree.tokens(rank)
        outputs = call(layer, tree.row(rank, padding), inputs[tokens + [0] * padding])
        assert outputs.isfinite().all()
        return tokens, outputs[: len(tokens)]

    return results(layer, tree, outputs_of)


def errors(got, expected):
    assert got.keys() == expected.keys()
    return {n: float((got[n].float() - v).norm() / v.float().norm()) for n, v in expected.items()}


def assert_same(got, expected, tolerance=2e-4):
    for name, error in errors(got, expected).items():
        assert error < tolerance, f"{name} is off by {error:.1e}"
