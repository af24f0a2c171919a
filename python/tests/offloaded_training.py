"""A loop that trains a model in memory or offloaded, for the tests that compare the two."""

import torch
from torch.nn.utils import clip_grad_norm_, parameters_to_vector
from transformers import AutoModelForCausalLM

import lockstep
from support import VOCABULARY, make_model

ADAMW = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}


def save_model(directory, family="llama", **settings):
    torch.manual_seed(0)
    make_model(family, **{"num_hidden_layers": 4, **settings}).save_pretrained(directory)
    return directory


def steps(count, batches=2, seed=0):
    """Return some optimizer steps, each a list of batches with different lengths."""
    draw = torch.Generator().manual_seed(seed)

    def batch(length):
        ids = torch.randint(1, VOCABULARY, (2, length), generator=draw)
        return {"input_ids": ids, "labels": ids, "use_cache": False}

    return [[batch(6 + 2 * number) for number in range(batches)] for _ in range(count)]


def least_budget(directory, **options):
    try:
        lockstep.offload_pretrained(directory, budget=1, train=True, **options)
    except ValueError as error:
        return int(str(error).rpartition("at least ")[2].replace(",", ""))


def offloaded(saved, over_least=1.5, **options):
    """Offload a saved model for training, with a budget that is a multiple of the least."""
    budget = int(over_least * least_budget(saved))
    return lockstep.offload_pretrained(saved, budget=budget, train=True, **options).train()


def in_memory(directory, **options):
    return AutoModelForCausalLM.from_pretrained(directory, **options).train()


def optimizer_for(model, kind=torch.optim.AdamW, groups=None, **options):
    options = options or ADAMW
    params = groups(model) if groups else model.parameters()
    if hasattr(model, "offload_stats"):
        return lockstep.offload_optimizer(kind, params, **options)
    return kind(params, **options)


def loop(model, batches):
    """Do what ``accumulate`` does, one batch after another."""
    losses = []
    for batch in batches:
        losses.append(model(**batch).loss / len(batches))
        losses[-1].backward()
    return [loss.detach() for loss in losses]


def train(model, optimizer, steps, passes=loop, max_norm=0.5, after_step=None):
    """Take clipped steps, and return the loss and the gradient's norm of each."""
    history = []
    for batches in steps:
        loss = sum(passes(model, batches))
        if isinstance(optimizer, lockstep.OffloadedOptimizer):
            optimizer.max_grad_norm = max_norm
            optimizer.step()
            norm = optimizer.grad_norm
        else:
            norm = clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
        (after_step or optimizer.zero_grad)()
        history.append([loss.item(), norm.item()])
    return torch.tensor(history)


def weights(model):
    return parameters_to_vector(p.detach().clone().cpu() for p in model.parameters())


def assert_same_update(got, want, before, tolerance=1e-4):
    assert (want - before).norm() > 0
    assert (got - want).norm() <= tolerance * (want - before).norm()


def bytes_moved(model):
    return model.offload_stats.bytes_read + model.offload_stats.bytes_written
