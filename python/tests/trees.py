"""Random groups of rows that share prefixes, and what they give one at a time."""

import random

import torch

from support import VOCABULARY


def make_trees(seed, groups, size, longest=20):
    """Each row goes on from some tokens of an earlier one of its group, with labels anywhere."""
    draw, rows = random.Random(seed), []
    for group in range(groups):
        for _ in range(size):
            earlier = draw.choice(rows[group * size :] or [{"input_ids": []}])["input_ids"]
            tokens = earlier[: draw.choice([len(earlier), draw.randint(0, len(earlier))])]
            added = draw.randint(0 if tokens else 1, longest - len(tokens))
            tokens += [draw.randrange(VOCABULARY) for _ in range(added)]
            labels = [token if draw.random() < 0.7 else -100 for token in tokens]
            rows.append({"input_ids": tokens, "labels": labels, "number": len(rows)})
    return rows


def distinct_tokens(rows):
    return len({tuple(r["input_ids"][: n + 1]) for r in rows for n in range(len(r["input_ids"]))})


def log_probs_alone(model, row):
    logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
    labels = torch.tensor(row["labels"][1:], dtype=torch.long)
    scores = -torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return torch.cat([scores.new_zeros(1), scores])


def by_sample(batch, values):
    """Return the number of each row that a batch owns, with the values of its tokens."""
    real = batch.get("attention_mask", torch.ones_like(batch["seq_idx"])) == 1
    numbers = [] if batch["is_filler"] else batch["number"].tolist()
    return [(number, values[real & (batch["seq_idx"] == i)]) for i, number in enumerate(numbers)]
