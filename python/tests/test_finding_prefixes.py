"""Prefixes that are found without groups: in a step, in a dataset and in a stream."""

import random
from collections import Counter
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lockstep
from forked import fork
from kinds import gradient
from lockstep._data.step import assign_samples
from lockstep._model.sizes import BatchSize, BatchSizes
from support import VOCABULARY, backward_unpacked, make_model
from trees import by_sample, distinct_tokens, log_probs_alone, make_trees

MODEL = make_model(max_position_embeddings=512)
SIZES = BatchSizes((BatchSize(32), BatchSize(64, 1200), BatchSize(10**6, 1500)), overhead=4)
OPTIONS = {"model": MODEL, "share_prefixes": True, "columns": ["number"]}


def with_prompts(count, prompts=(30,), longest=10, seed=0):
    """Return rows that take turns to begin with system prompts of some lengths."""
    draw = random.Random(seed)

    def tokens(length):
        return [draw.randrange(VOCABULARY) for _ in range(length)]

    systems = [tokens(length) for length in prompts]
    ids = [systems[n % len(systems)] + tokens(draw.randint(1, longest)) for n in range(count)]
    return [{"input_ids": own, "labels": own, "number": n} for n, own in enumerate(ids)]


def sizes_of(batches):
    return [batch["input_ids"].numel() for batch in batches]


def numbers_in(batches):
    return [n for batch in batches if not batch["is_filler"] for n in batch["number"].tolist()]


def assert_right_scores(batches, rows):
    with torch.no_grad():
        for batch in batches:
            for number, scores in by_sample(batch, lockstep.log_probs(MODEL, batch)):
                torch.testing.assert_close(scores, log_probs_alone(MODEL, rows[number]))


@settings(max_examples=20)
@given(seed=st.integers(0, 999), sizes=st.sampled_from([None, 40, SIZES]), pairs=st.booleans())
def test_a_step_is_one_tree_and_gives_the_gradient_of_each_sample(seed, sizes, pairs):
    rows = make_trees(seed, 2, 4)
    groups = random.Random(seed).sample([0, 1, 2, 3] * 2, 8) if pairs else None
    batches = lockstep.pack_step(rows, sizes, groups=groups, **OPTIONS)
    backward_unpacked(MODEL, rows)
    want = gradient(MODEL)
    for batch in batches:
        MODEL(**batch).loss.backward()
    torch.testing.assert_close(gradient(MODEL), want)
    numbers = numbers_in(batches)
    assert sorted(numbers) == list(range(8))
    for first, second in zip(numbers[::2], numbers[1::2], strict=True) if pairs else ():
        assert first < second
        assert groups[first] == groups[second]

    tokens = [row["input_ids"] for row in rows]
    (assigned,) = assign_samples(tokens, groups, sizes, lockstep.Cost._default_for(MODEL.config), 1)
    assert [batch.tokens for batch in assigned] == sizes_of(batches)
    assert [sorted(b.samples) for b in assigned] == [sorted(numbers_in([b])) for b in batches]


def test_pairs_share_a_system_prompt_and_a_short_start_is_not_shared():
    rows = with_prompts(8, longest=3)
    (batch,) = lockstep.pack_step(rows, 200, group_size=2, **OPTIONS)
    assert batch["input_ids"].numel() <= distinct_tokens(rows) + 2

    rows = [[1, 2, 3, *[number + 4] * 97] for number in range(4)]
    (batch,) = lockstep.pack_step(rows, 400, model=MODEL, share_prefixes=True)
    assert batch["cu_seq_lens_q"].tolist() == [0, 100, 200, 300, 400]


def test_the_turns_of_a_conversation_are_attended_to_as_one_sample():
    (conversation, other), ends = with_prompts(2, prompts=(40, 20)), (10, 20, 20, 30)
    turns = [dict.fromkeys(("input_ids", "labels"), conversation["input_ids"][:n]) for n in ends]
    rows = [row | {"number": number} for number, row in enumerate([*turns, other])]
    (batch,) = lockstep.pack_step(rows, None, **OPTIONS)
    assert sorted(batch["cache"].bounds.lengths) == sorted([30, len(other["input_ids"])])
    assert_right_scores([batch], rows)


@pytest.mark.parametrize(
    ("rows", "layout", "sizes"),
    [
        ([[n] * 16 for n in range(6)] + [[9] * 50], "packed", [50, 32, 32, 32]),
        ([[1] * 28 + [n] * 8 for n in range(2, 6)], "packed", [60]),
        ([[n] * 15 for n in range(2)] + [[n] * 4 for n in range(2, 10)], "padded", [32, 30]),
    ],
)
def test_batches_leave_the_fastest_size_only_where_that_pays(rows, layout, sizes):
    options = {"share_prefixes": True} if layout == "packed" else {"layout": layout}
    batches = lockstep.pack_step(rows, SIZES, model=MODEL, **options)
    assert sorted(sizes_of(batches), reverse=True) == sizes


def test_a_prefix_is_repeated_on_another_rank_only_where_that_is_quicker():
    tokens = [row["input_ids"] for row in with_prompts(8, prompts=(30, 30))]
    plan = assign_samples(tokens, None, None, lockstep.Cost(), 2)
    assert sorted(batch.samples for (batch,) in plan) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    plan = assign_samples(tokens[::2], None, None, lockstep.Cost(), 2)
    assert all(len(batch.samples) < 4 and not batch.is_filler for (batch,) in plan)


def test_later_steps_seldom_need_a_check_and_no_check_is_large():
    model, calls = make_model(max_position_embeddings=512), []
    model.model.embed_tokens.register_forward_hook(
        lambda _, inputs, __: calls.append(inputs[0].numel())
    )

    def checks(rows):
        calls.clear()
        lockstep.pack_step(rows, replace(SIZES, overhead=0), model=model, share_prefixes=True)
        return bool(calls)

    assert checks([[n] * 100 for n in range(20)])
    assert max(calls) <= 300
    assert not checks([[1] * 100 + [n] * 10 for n in range(2, 12)])
    assert not checks([[1, 2], [3]])
    assert not checks([[1] * 150])
    assert checks([[1] * 400])
    assert not checks([[1] * 512])


def step_on_a_rank(rank):
    rows, gathers = with_prompts(6, prompts=(30, 12)), []
    gather = torch.distributed.all_gather_object
    torch.distributed.all_gather_object = lambda *call: gathers.append(gather(*call))
    found = []
    lockstep.pack_step(rows, 32, context_parallel=True, check_isolation=False, **OPTIONS)
    for options in {"context_parallel": True}, {"context_parallel": True, "group_size": 2}, {}:
        limit = 32 if options else SIZES
        gathers.clear()
        batches = lockstep.pack_step(rows, limit, check_isolation=False, **options, **OPTIONS)
        assert len(gathers) == 2
        assert_right_scores(batches, rows)
        found.append((len(batches), numbers_in(batches)))
    return found


def test_ranks_share_a_step_after_two_agreements():
    for (count, first), (other_count, second) in zip(*fork(2, step_on_a_rank), strict=True):
        assert count == other_count
        assert sorted(first + second) == list(range(6))


def as_arrow(rows):
    """Return a dataset of several chunks, whose rows are stored in another order."""
    parts = [datasets.Dataset.from_list(part[::-1]) for part in (rows[7:], rows[:7])]
    return datasets.concatenate_datasets(parts).select(range(len(rows))[::-1])


def as_stream(rows):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(2)


@pytest.mark.parametrize("make", [list, as_arrow, as_stream])
def test_a_system_prompt_counts_once_in_each_batch_and_a_run_resumes(make):
    rows = with_prompts(40)
    rows[5]["input_ids"] = rows[5]["labels"] = [3] * 64  # It lacks the prompt, and fills a batch.
    rows[39]["input_ids"] = rows[39]["labels"] = rows[0]["input_ids"][:9]
    whole = list(lockstep.PackedLoader(make(rows), 64, **OPTIONS))
    assert max(sizes_of(whole)) <= 64
    assert len(whole) <= 9
    assert sorted(numbers_in(whole)) == list(range(40))
    assert_right_scores(whole[:3], rows)

    state, seen = None, Counter()
    for budget, shares, steps in (64, False, 2), (64, True, 2), (80, True, 99):
        loader = lockstep.PackedLoader(make(rows), budget, **OPTIONS | {"share_prefixes": shares})
        if state:
            loader.load_state_dict(state)
        batches = [batch for _, batch in zip(range(steps), loader, strict=False)]
        assert max(sizes_of(batches)) <= budget
        seen.update(numbers_in(batches))
        state = loader.state_dict()
    assert seen == Counter(range(40))


def test_other_prefixes_are_shared_in_the_batches_of_an_ordinary_shuffle():
    rows = with_prompts(30, prompts=(20, 20, 20))
    sharing = lockstep.PackedLoader(rows, 128, num_workers=1, **OPTIONS)
    plain = list(lockstep.PackedLoader(rows, 128, model=MODEL, columns=["number"]))
    batches = list(sharing)
    assert len(sharing) == len(plain)
    assert numbers_in(batches) == numbers_in(plain)
    assert sum(sizes_of(batches)) < 0.8 * sum(sizes_of(plain))
    assert_right_scores(batches[:2], rows)


def test_a_row_that_has_lost_its_prompt_is_refused():
    rows = with_prompts(20)
    loader = lockstep.PackedLoader(rows, 64, **OPTIONS)
    for number, row in enumerate(rows):
        row["input_ids"] = np.full(len(row["input_ids"]), number)
    with pytest.raises(ValueError, match="different tokens where they were planned to share"):
        list(loader)
