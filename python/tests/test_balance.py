"""Packing one step in memory."""

import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import lockstep
from forked import error_of
from lockstep._distributed.roles import backend_for
from lockstep._planner.connection import KEPT


@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(1, 50)), min_size=1, max_size=60),
    st.sampled_from([None, 100, 250]),
    st.integers(1, 9),
)
def test_each_pair_is_in_one_batch_once_and_ranks_have_as_many(pairs, max_tokens, replicas):
    lengths = np.array(pairs).flatten()
    plan = lockstep.balance(lengths, max_tokens, replicas, group_size=2)
    assert len(plan) == replicas
    assert {len(own) for own in plan} == {len(plan[0]) if max_tokens else 1}
    batches = [batch for own in plan for batch in own]
    served = [row for batch in batches if not batch.filler for row in batch]
    assert sorted(served) == list(range(len(lengths)))
    for batch in batches:
        assert 0 < lengths[batch].sum() <= (max_tokens or np.inf)
        assert [row + 1 for row in batch[::2]] == batch[1::2]


@given(
    st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=8), min_size=1, max_size=6),
    st.sampled_from([1, 4, 16]),
    st.integers(1, 4),
)
def test_batches_that_share_blocks_hold_each_sample_once_and_fit(completions, size, replicas):
    random = np.random.default_rng(0)
    prompts = [random.integers(1000, size=length).tolist() for length in range(50, 56)]
    samples = [
        prompt + random.integers(1000, size=length).tolist()
        for prompt, lengths in zip(prompts, completions, strict=False)
        for length in lengths
    ]
    hashes = [
        [hash((*s[i : i + size],)) for i in range(0, len(s) - size + 1, size)] for s in samples
    ]
    lengths = list(map(len, samples))
    plan = lockstep.balance(lengths, 120, replicas, block_hashes=hashes, block_size=size)
    assert len(set(map(len, plan))) == 1
    batches = [batch for own in plan for batch in own if not batch.filler]
    assert sorted(row for batch in batches for row in batch) == list(range(len(samples)))
    for batch in batches:
        assert batch.lengths == [lengths[row] for row in batch]
        assert len({(*samples[row][: i + 1],) for row in batch for i in range(lengths[row])}) <= 120


@pytest.mark.parametrize("offset", [0, -5, 2**63, 2**127])
def test_samples_with_the_same_first_blocks_meet_in_a_batch(offset):
    hashes = [[offset + row % 2] * 6 + [2 + row] for row in range(8)]
    plan = lockstep.balance([115] * 8, 200, 2, block_hashes=hashes, block_size=16)
    assert sorted(plan) == [[[0, 2, 4, 6]], [[1, 3, 5, 7]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_hashes": [[1]]}, "block_hashes has 1 samples, but lengths has 2"),
        ({"block_hashes": [[1], [1]], "block_size": 2}, r"row 1 has 4 tokens, .* shape \(1,\)"),
        ({"block_hashes": [[], []], "block_size": 0}, "block_size is 0"),
        ({"block_hashes": [[], []], "align": 2}, "block_hashes cannot go with align"),
    ],
)
def test_bad_hashes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        lockstep.balance([3, 4], 8, 1, **options)


def test_ranks_get_nearly_the_same_cost():
    lengths = np.random.default_rng(0).lognormal(6, 1, 1000).astype(int).clip(1, 8192)
    plan = lockstep.balance(lengths, 16384, 8)
    costs = [sum((n * (6 * 4096 + n)).sum() for n in (lengths[b] for b in own)) for own in plan]
    assert len(plan[0]) == -(-lengths.sum() // (8 * 16384))
    assert max(costs) < 1.005 * np.mean(costs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3, 9], 8, 2), "row 1: a sample of 9 tokens .*\nhint: raise max_tokens, or shorten"),
        (([2**25], None, 1), "^row 0: .* for one sample\nhint: shorten the samples$"),
        (([3, 0], 8, 2), "row 1 has no tokens"),
        (([3], 0, 2), "max_tokens is 0"),
        (([3], 8, 2**21), "num_replicas must be from 1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        lockstep.balance(*arguments)


def test_the_planner_outlasts_errors_interrupts_threads_forks_and_its_own_death(monkeypatch):
    def right(count):
        return sorted(lockstep.balance([5] * count, None, 1)[0][0]) == list(range(count))

    def interrupt():
        raise KeyboardInterrupt

    assert right(1)
    planner = KEPT
    planner._process.kill()
    planner._process.wait()
    assert right(2)

    stdout = planner._process.stdout
    monkeypatch.setattr(
        planner._process, "stdout", SimpleNamespace(readline=interrupt, close=stdout.close)
    )
    with pytest.raises(KeyboardInterrupt):
        right(3)
    assert right(4)

    if (child := os.fork()) == 0:
        os._exit(not all(map(right, range(1, 50))))
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(right, range(50, 100)))
    assert os.waitpid(child, 0)[1] == 0


def test_columns_follow_their_samples_and_tokens():
    rows = [
        {"input_ids": [1, 2, 3], "reward": 1, "old": [0.1, 0.2, 0.3]},
        {"input_ids": [0, 4], "attention_mask": [0, 1], "reward": 0.5, "old": [9, 0.4]},
    ]
    batch = lockstep.PackedCollator(2, columns=["reward", "old"])(rows)
    assert batch["reward"].tolist() == [1, 0.5]
    assert batch["old"].tolist() == [pytest.approx([0.1, 0.2, 0.3, 0, 0.4, 0])]
    with pytest.raises(ValueError, match="no column 'value'"):
        lockstep.PackedCollator(columns=["value", "old"])(rows)
    with pytest.raises(ValueError, match=r"3 tokens, but its old has shape \(2,\)"):
        lockstep.PackedCollator(columns=["old"])([{**rows[0], "old": [1, 2]}])


def test_padding_leaves_a_column_of_bfloat16():
    old = torch.tensor([9, 0.5, 2], dtype=torch.bfloat16)
    row = {"input_ids": [0, 4, 5], "attention_mask": [0, 1, 1], "old": old}
    (batch,) = lockstep.pack_step([row], None, model=None, columns=["old"])
    torch.testing.assert_close(batch["old"], old[None, 1:])


def test_what_is_not_rows_is_named():
    with pytest.raises(TypeError, match="rows is a mapping of columns"):
        lockstep.pack_step({"input_ids": [[1, 2], [3]]}, 8, model=None)
    with pytest.raises(ValueError, match="rows is empty"):
        lockstep.pack_step([], 8, model=None)


ROWS = [{"input_ids": [row] * (2 + row % 5), "row": row} for row in range(12)]


def scenarios(_):
    rank = dist.get_rank()
    os.environ["ROLE_NAME"] = ["trainer", "rollout", "trainer"][rank]
    mesh = lockstep.role_mesh("cpu")
    result = {"mesh": (mesh.mesh_dim_names, mesh.mesh.tolist())}
    if rank != 1:
        options = {"columns": ["row"], "device_mesh": mesh}
        result["batches"] = lockstep.pack_step(ROWS, 16, model=None, group_size=3, **options)
        result["scarce"] = lockstep.pack_step(ROWS[:1], 16, model=None, **options)
        result["error"] = error_of(
            lambda: lockstep.pack_step(ROWS[rank:], 16, model=None, **options)
        )
        masked = [{"input_ids": [1, 2, 3], "completion_mask": [0, rank // 2, 1]}]
        result["labels"] = error_of(
            lambda: lockstep.pack_step(masked, 8, model=None, device_mesh=mesh)
        )
    return result


def test_a_roles_ranks_share_a_step(on_ranks):
    first, other, second = on_ranks(3, scenarios)
    assert first["mesh"] == second["mesh"] == (("trainer",), [0, 2])
    assert other["mesh"] == (("rollout",), [1])

    assert len(first["batches"]) == len(second["batches"])
    batches = first["batches"] + second["batches"]
    assert sorted(torch.cat([batch["row"] for batch in batches]).tolist()) == list(range(12))
    for batch in batches:
        assert torch.equal(batch["row"][batch["seq_idx"]], batch["input_ids"])
    for step in batches, first["scarce"] + second["scarce"]:
        labels = sum(int((batch["labels"] != -100).sum()) for batch in step)
        assert {int(batch["num_items_in_batch"]) for batch in step} == {labels}
    assert "ranks disagree on the number of rows" in first["error"] == second["error"]
    assert "ranks disagree on the checksum of labels" in first["labels"]


def test_only_a_role_whose_ranks_each_have_a_gpu_gets_nccl():
    assert "nccl" in backend_for(["a 0", "a 1", "b 0"])
    assert backend_for(["a 0", "a 0"]) == backend_for(["a 0", None]) == "gloo"
