"""A backend for torch.compile that tells which graphs were built, and batches that all differ."""

import contextlib

import torch
from torch._dynamo.backends.registry import lookup_backend

import kinds
import lockstep


class Graphs:
    """Compiles with another backend.

    Attributes:
        built: For each graph, how many layers' attention it holds.
        run: The same for each run of a graph that holds any.
    """

    def __init__(self, backend="aot_eager"):
        self.backend, self.built, self.run = lookup_backend(backend), [], []

    def __call__(self, graph, inputs):
        layers, compiled = attentions_in(graph), self.backend(graph, inputs)
        self.built.append(layers)

        def run(*args):
            self.run += [layers] if layers else []
            return compiled(*args)

        return run


def attentions_in(graph):
    """Count the calls of Lockstep's operator, also those in the subgraphs of checkpoints."""
    count = sum(str(node.target).startswith("lockstep.call") for node in graph.graph.nodes)
    parts = (getattr(graph, n.target) for n in graph.graph.nodes if n.op == "get_attr")
    return count + sum(attentions_in(p) for p in parts if isinstance(p, torch.fx.GraphModule))


@contextlib.contextmanager
def fresh_compiler():
    torch.compiler.reset()
    config = torch._dynamo.config
    name = "recompile" if hasattr(config, "fail_on_recompile_limit_hit") else "cache"
    # Some of transformers' attention modules set a global variable, even inside a checkpoint.
    settings = f"fail_on_{name}_limit_hit", "skip_fwd_side_effects_in_bwd_under_checkpoint"
    with config.patch({each: True for each in settings if hasattr(config, each)}):
        yield
    torch.compiler.reset()


def layers_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]


def varied_rows(number, shared=True):
    """Return rows that differ from those of another number in count, lengths and labels."""
    draw = torch.Generator().manual_seed(number)
    prompt = torch.randint(3, 150, (18 + 3 * number,), generator=draw).tolist() if shared else []
    rows = []
    for length in torch.randint(4, 30, (2 + number * 5 % 11,), generator=draw).tolist():
        ids = prompt + torch.randint(3, 150, (length,), generator=draw).tolist()
        unlabelled = 1 if number % 3 == 2 else len(ids) - length // 2
        rows.append({"input_ids": ids, "labels": [-100] * unlabelled + ids[unlabelled:]})
    return rows


def varied_batches(model, count, shared=True, **options):
    for number in range(count):
        rows = varied_rows(number, shared)
        yield from lockstep.pack_step(rows, 1024, model=model, share_prefixes=shared, **options)


def gradient_of(model, loss):
    loss.backward()
    return kinds.gradient(model)
