"""Small models and data, and the unpacked computation that packing must equal."""

import random
import re
from collections import Counter
from pathlib import Path

import torch

from lockstep import PackedSampler, Piece

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).parent / "testdata" / "released"  # what the first release wrote
VOCABULARY = 97


def manual_code(page, containing):
    """Return the first block of Python on a page of the manual that has some text."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    return next(block for block in blocks if containing in block)


def make_model(family="llama", **overrides):
    """Return a seeded, tiny causal language model without dropout."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    if family == "gpt2":
        settings.update(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    else:
        settings.update(intermediate_size=48, num_key_value_heads=2, head_dim=16)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | overrides))


def make_lengths(count, longest=24, seed=0):
    draw = random.Random(seed)
    return [draw.randint(2, longest) for _ in range(count)]


def make_rows(count, longest=24, seed=0):
    """Return rows whose first token is their number, with a masked prompt of random length."""
    draw = random.Random(seed)
    rows = []
    for number, length in enumerate(make_lengths(count, longest, seed)):
        tokens = [number] + [draw.randrange(VOCABULARY) for _ in range(length - 1)]
        prompt = draw.randrange(length)
        rows.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
    return rows


def rows_in(batch):
    """Return the numbers of the ``make_rows`` rows in a collated batch."""
    return batch["input_ids"][0, batch["cu_seq_lens_q"][:-1].long()].tolist()


def backward_unpacked(model, rows):
    """Accumulate the gradient of the rows' mean loss, running one row at a time."""
    labels = max(sum(label != -100 for row in rows for label in row["labels"][1:]), 1)
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
        targets = torch.tensor(row["labels"][1:], dtype=torch.long)
        (torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / labels).backward()


def gradients(model):
    grads = [parameter.grad for parameter in model.parameters()]
    return torch.cat(
        [(g.full_tensor() if hasattr(g, "full_tensor") else g).flatten() for g in grads]
    )


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def all_ranks(lengths, max_tokens, ranks, **options):
    return [PackedSampler(lengths, max_tokens, ranks, rank, **options) for rank in range(ranks)]


def spans(batch):
    """Return the row, start and stop of each of a sampler's batch's entries."""
    return [
        (entry.row, entry.start, entry.stop) if isinstance(entry, Piece) else (entry, 0, length)
        for entry, length in zip(batch, batch.lengths, strict=True)
    ]


def tokens_served(batches):
    """Count how often each token, named by its row and place, is trained on."""
    return Counter(
        (row, place)
        for batch in batches
        if not batch.filler
        for row, start, stop in spans(batch)
        for place in range(start, stop)
    )


def every_token(lengths):
    return Counter((row, place) for row, length in enumerate(lengths) for place in range(length))
