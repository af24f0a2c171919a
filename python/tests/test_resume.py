import io
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lockstep import PackedCollator, PackedDataset, PackedLoader, PackedSampler
from lockstep._data.settings import Settings
from support import (
    RELEASED,
    all_ranks,
    every_token,
    make_lengths,
    make_model,
    make_rows,
    rows_in,
    spans,
    tokens_served,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*filler")

LENGTHS = make_lengths(200)
ROWS = make_rows(90)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def take(batches, count):
    return list(itertools.islice(batches, count))


def saved_after(sampler, count):
    take(sampler, count)
    return through_a_file(sampler.state_dict())


runs = st.fixed_dictionaries(
    {
        "ranks": st.integers(1, 4),
        "max_tokens": st.integers(8, 40),
        "gradient_accumulation_steps": st.integers(1, 2),
        "align": st.sampled_from([1, 4]),
        "shuffle": st.booleans(),
        "layout": st.sampled_from(["packed", "padded"]),
        "max_length": st.none() | st.integers(5, 30),
    }
)


@given(
    lengths=st.lists(st.integers(0, 90), min_size=1, max_size=50).filter(any),
    interrupted=st.lists(st.tuples(runs, st.integers(0, 6)), min_size=1, max_size=4),
    last=runs,
)
@pytest.mark.filterwarnings("ignore:.*no tokens")
def test_no_token_is_lost_or_repeated_over_any_chain_of_resumes(lengths, interrupted, last):
    state, batches = None, []
    for settings, steps in [*interrupted, (last, 10**6)]:
        states = []
        for sampler in all_ranks(lengths, too_long="split", **settings):
            if state:
                sampler.load_state_dict(state)
            sampler.set_epoch(2)
            count = min(steps * settings["gradient_accumulation_steps"], len(sampler))
            served = take(sampler, count)
            assert len(served) == count
            batches += served
            states.append(sampler.state_dict())
        state = through_a_file(states[0])
        assert states == [state] * settings["ranks"]
    assert state["finished"]
    assert tokens_served(batches) == every_token(lengths)


@pytest.mark.parametrize("options", [{}, {"too_long": "split"}])
@pytest.mark.parametrize("replanned", [False, True])
def test_the_same_settings_continue_identically(options, replanned):
    def make():
        return PackedSampler(LENGTHS, 16 if options else 64, 2, 1, **options)

    original = make()
    original.set_epoch(5)
    if replanned:
        original.load_state_dict(saved_after(PackedSampler(LENGTHS, 30, 3, 0), 4))
    batches = iter(original)
    take(batches, 7)
    resumed = make()
    resumed.load_state_dict(through_a_file(original.state_dict()))
    assert resumed.epoch == original.epoch
    assert len(resumed) == len(rest := list(batches))
    assert list(resumed) == rest

    original.set_epoch(6)
    resumed.set_epoch(6)
    assert len(resumed) == len(make())
    assert list(resumed) == list(original)


def change_planner(monkeypatch, **changes):
    options = Settings.options
    monkeypatch.setattr(Settings, "options", lambda settings: options(settings) | changes)


def test_holds_when_the_planner_changes(monkeypatch):
    sampler = PackedSampler(LENGTHS, 64)
    batches = iter(sampler)
    before, state, old_rest = take(batches, 9), sampler.state_dict(), list(batches)

    change_planner(monkeypatch, Seed=99)
    resumed = PackedSampler(LENGTHS, 64)
    resumed.load_state_dict(state)
    rest = list(resumed)
    assert rest != old_rest
    assert tokens_served(before + rest) == every_token(LENGTHS)


def test_groups_stay_together_in_the_rest():
    samplers = all_ranks(LENGTHS, 64, 2, group_size=2)
    batches = [batch for sampler in samplers for batch in take(sampler, 5)]
    for sampler in all_ranks(LENGTHS, 100, 3, group_size=2):
        sampler.load_state_dict(samplers[0].state_dict())
        batches += sampler
    assert tokens_served(batches) == every_token(LENGTHS)
    assert all(batch[1::2] == [row + 1 for row in batch[::2]] for batch in batches)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_rest_is_served_even_if_drop_last_would_leave_nothing():
    sampler = PackedSampler(LENGTHS, 64, drop_last=True)
    batches = take(sampler, len(sampler) - 1)
    for resumed in all_ranks(LENGTHS, 64, 8, drop_last=True):
        resumed.load_state_dict(sampler.state_dict())
        batches += resumed
    assert tokens_served(batches) == every_token(LENGTHS)


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_a_truncated_row_is_done_with():
    state = saved_after(PackedSampler([30, 5], 10, too_long="truncate", shuffle=False), 1)
    resumed = PackedSampler([30, 5], 40)
    resumed.load_state_dict(state)
    assert list(resumed) == [[1]]


def test_a_step_that_was_only_begun_is_served_again():
    loader = PackedLoader(ROWS, 64, model=None, gradient_accumulation_steps=3)
    epoch = [rows_in(batch) for batch in loader]
    loader.set_epoch(0)
    resumed = PackedLoader(ROWS, 64, model=None, gradient_accumulation_steps=3)
    resumed.load_state_dict(saved_after(loader, 5))
    assert [rows_in(batch) for batch in resumed] == epoch[3:]


def test_a_look_at_the_first_batch_does_not_lose_the_place():
    loader = PackedLoader(ROWS, 64, model=None)
    epoch = [rows_in(batch) for batch in loader]
    loader.set_epoch(0)
    loader.load_state_dict(saved_after(loader, 5))
    assert rows_in(next(iter(loader))) == epoch[5]
    assert [rows_in(batch) for batch in loader] == epoch[5:]
    assert sorted(row for batch in loader for row in rows_in(batch)) == list(range(90))


@pytest.mark.parametrize("make", [lambda: packed(64), lambda: PackedSampler(LENGTHS, 64)])
def test_a_finished_pass_is_followed_by_the_next_epoch(make):
    def text(batches):
        return [str(batch) for batch in batches]

    left_alone, told = make(), make()
    for epoch in range(3):
        told.set_epoch(epoch)
        take(left_alone, 2)  # a pass that is abandoned does not count
        assert text(take(left_alone, len(left_alone))) == text(told)
        assert left_alone.epoch == epoch


@pytest.mark.parametrize("taken", [0, 5, 10**6])
def test_a_bare_sampler_leaves_out_what_workers_have_prefetched(taken):
    sampler, resumed = (PackedSampler(LENGTHS, 64, gradient_accumulation_steps=2) for _ in range(2))
    epoch = [list(batch) for batch in resumed]
    batches = iter(DataLoader(range(200), batch_sampler=sampler, collate_fn=list, num_workers=2))
    served = take(batches, taken)
    del batches
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == epoch[len(served) // 2 * 2 :]


def test_the_first_releases_state_opens_with_a_model():
    saved = torch.load(RELEASED / "loader.pt", weights_only=True)
    loader = PackedLoader(ROWS, 64, model=make_model())
    assert loader.state_dict().keys() == saved["loader"].keys()  # or DCP would not load it
    loader.load_state_dict(saved["loader"])
    assert loader.epoch == 1
    assert sorted(itertools.chain(saved["seen"], *map(rows_in, loader))) == list(range(90))


def test_the_first_releases_state_of_packed_rows_counts_their_samples():
    pairs = [(a["input_ids"], b["input_ids"]) for a, b in zip(ROWS[::2], ROWS[1::2], strict=True)]
    rows = [
        {"input_ids": a + b, "position_ids": [*range(len(a)), *range(len(b))]} for a, b in pairs
    ]
    saved = torch.load(RELEASED / "packed_rows.pt", weights_only=True)
    loader = PackedLoader(rows, 64, model=None)
    loader.load_state_dict(saved["loader"])
    seen = [row + second for row in saved["seen"] for second in (0, 1)]
    assert sorted(itertools.chain(seen, *map(rows_in, loader))) == list(range(90))


def stateful(max_tokens, **options):
    sampler = PackedSampler([len(row["input_ids"]) for row in ROWS], max_tokens)
    return StatefulDataLoader(
        PackedDataset(ROWS), batch_sampler=sampler, collate_fn=PackedCollator(), **options
    )


def packed(max_tokens, **options):
    return PackedLoader(ROWS, max_tokens, model=None, **options)


def epoch_of(loader, epoch):
    loader.batch_sampler.set_epoch(epoch)
    return map(rows_in, loader)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [packed, stateful])
class TestLoaders:
    def test_prefetched_batches_are_not_consumed(self, make, workers):
        loader = make(64, num_workers=workers)
        batches = epoch_of(loader, 1)
        before, state, rest = take(batches, 4), through_a_file(loader.state_dict()), list(batches)

        same, other = make(64, num_workers=workers), make(100, num_workers=workers)
        same.load_state_dict(state)
        other.load_state_dict(state)
        assert list(epoch_of(same, 1)) == rest
        assert sorted(itertools.chain(*before, *epoch_of(other, 1))) == list(range(90))
        assert list(epoch_of(same, 2)) == list(epoch_of(loader, 2))

    def test_a_state_from_the_end_of_an_epoch_leads_into_the_next(self, make, workers):
        loader, resumed = make(64, num_workers=workers), make(64, num_workers=workers)
        list(epoch_of(loader, 1))
        resumed.load_state_dict(through_a_file(loader.state_dict()))
        assert list(epoch_of(resumed, 2)) == list(epoch_of(loader, 2))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_passes_through_a_distributed_checkpoint(tmp_path):
    import torch.distributed.checkpoint as dcp

    loader, resumed = packed(64), packed(100)
    before = take(epoch_of(loader, 1), 4)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert sorted(itertools.chain(*before, *map(rows_in, resumed))) == list(range(90))


def test_the_state_takes_a_bit_a_row():
    state = saved_after(PackedSampler(np.full(80_000, 5), 4096), 40)
    assert [len(bits) for bits in state["consumed"]] == [10_000]


def test_a_state_of_version_one_keeps_its_meaning():
    state = {
        "format": "lockstep.state",
        "version": 1,
        "rows": 3,
        "lengths_checksum": "7566b39dddda1f96",
        "epoch": 4,
        "step": 1,
        "finished": False,
        "piece_sizes": [10],
        "consumed": [bytes([0b001010])],  # pieces: 0:10 10:20 20:30 30:35 | 0:4 | 0:6
    }
    sampler = PackedSampler([35, 4, 6], 64, shuffle=False)
    sampler.load_state_dict(state)
    assert sampler.epoch == 4
    assert [spans(batch) for batch in sampler] == [[(0, 0, 10), (0, 20, 30), (1, 0, 4), (2, 0, 6)]]


@pytest.mark.parametrize(
    ("rows", "difference"),
    [
        (ROWS[:-1], "it had 90 rows, and this one has 89"),
        (ROWS[::-1], "the rows differ in length or in order"),
        ([row["input_ids"][::-1] for row in ROWS], "the rows have the same lengths, but other"),
    ],
)
def test_state_from_another_data_set_is_refused(rows, difference):
    with pytest.raises(ValueError, match=f"from another dataset: {difference}"):
        PackedLoader(rows, 64, model=None).load_state_dict(saved_after(packed(64), 3))


def test_a_message_about_the_rest_names_the_data_sets_row(monkeypatch):
    state = saved_after(PackedSampler([2, 2, 2, 2, 3], 4, shuffle=False), 1)
    resumed = PackedSampler([2, 2, 2, 2, 3], 8)
    change_planner(monkeypatch, MaxTokens=2)
    with pytest.raises(ValueError, match=r"^row 4: a sample of 3 tokens"):
        resumed.load_state_dict(state)


@given(st.data())
def test_a_damaged_state_is_refused_or_serves_no_token_twice(data):
    sampler = PackedSampler(LENGTHS[:30], 16, too_long="split")
    state = saved_after(sampler, 5)
    name = data.draw(st.sampled_from(sorted(state)))
    scalars = st.none() | st.booleans() | st.integers(-2, 40) | st.binary(max_size=6) | st.text()
    state[name] = data.draw(scalars | st.lists(scalars, max_size=2))
    try:
        sampler.load_state_dict(state)
    except ValueError as error:
        assert "state" in str(error)  # noqa: PT017
    else:
        assert tokens_served(sampler) <= every_token(LENGTHS[:30])
