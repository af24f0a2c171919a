"""Batches as callers pass them to a model under pack_model, and what the plain model gives."""

import contextlib

import torch

from kinds import gradient
from lockstep._model.attention.layer import attend
from lockstep._model.attention.masks import LayerMask, PackedRow

_LAYERS = "DecoderLayer", "GPT2Block", "BloomBlock", "MambaBlock", "NemotronHBlock"


def forked_rows(lengths=(40, 7, 33, 21, 12, 38), prefix=18, seed=0):
    """Return random rows, of which the first, the third and so on begin with the same prefix."""
    draw = torch.Generator().manual_seed(seed)
    common, *rows = (torch.randint(3, 150, (n,), generator=draw) for n in (prefix, *lengths))
    for row in rows[::2]:
        row[:prefix] = common[: len(row)]
    return [row.tolist() for row in rows]


def padded(rows, side="right", width=None):
    width = width or max(map(len, rows))
    ids, mask = torch.zeros(2, len(rows), width, dtype=torch.long)
    for number, row in enumerate(rows):
        first = {"right": 0, "left": width - len(row), "both": (width - len(row)) // 2}[side]
        ids[number, first : first + len(row)] = torch.tensor(row)
        mask[number, first : first + len(row)] = 1
    return {"input_ids": ids, "attention_mask": mask}


def labelled(batch):
    """Label each token but the first of its row, which only padding could predict."""
    real = batch["attention_mask"]
    return batch | {"labels": batch["input_ids"].masked_fill(real * real.cumsum(1) < 2, -100)}


def attend_in_layer(layer, query, key, value, samples, window, implementation, **options):
    mask = LayerMask(PackedRow(samples, implementation), window, options.pop("bidirectional", ()))
    return attend(layer, query, key, value, mask, **{"scaling": 0.4, **options})[0]


@contextlib.contextmanager
def counting(model):
    """Yield a list that gets the number of tokens in each call of the model's first layer."""
    layer = next(m for m in model.modules() if type(m).__name__.endswith(_LAYERS))
    tokens = []

    def count(_, args, kwargs):
        tokens.append((args[0] if args else kwargs["hidden_states"]).shape[:-1].numel())

    with layer.register_forward_pre_hook(count, with_kwargs=True):
        yield tokens


def results(model, batch):
    """Return the logits at real tokens, the loss, the gradient and the tokens computed."""
    with counting(model) as tokens:
        output = model(**batch)
    output.loss.backward()
    logits, real = output.logits.detach(), batch["attention_mask"].bool()
    logits = logits[:, -real.shape[1] :][real] if logits.ndim == 3 else logits
    return logits, output.loss.detach(), gradient(model), tokens[-1]


def assert_same(got, want, tolerance=1e-4):
    for ours, theirs in zip(got[:3], want[:3], strict=True):
        assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()
