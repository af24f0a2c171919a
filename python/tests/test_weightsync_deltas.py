"""Deltas are exact, and are sent only where they pay."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from forked import fork
from lockstep import WeightSync
from lockstep._weightsync.deltas import Encoder, patch
from lockstep._weightsync.transport import shared_memory


def versions(seed, pairs, share):
    rng = np.random.default_rng(seed)
    old = rng.integers(0, 1 << 16, pairs, np.uint16)
    new = old ^ (rng.random(pairs) < share) * rng.integers(1, 1 << 16, pairs, np.uint16)
    return old.view(np.uint8), new.view(np.uint8)


def delta_of(old, new, encoder=None):
    encoder = encoder or Encoder(always=True)
    assert encoder.encode("key", old) is None
    return encoder.encode("key", new)


@given(st.integers(0, 99), st.sampled_from([4000, 65536, 65537, 200_001]), st.floats(0, 0.1))
def test_a_delta_gives_the_new_bytes_in_four_for_each_change(seed, pairs, share):
    old, new = versions(seed, pairs, share)
    changes, delta = (old.view(np.uint16) != new.view(np.uint16)).sum(), delta_of(old, new)
    assert len(delta) <= 4 * changes + 32
    assert patch(old, delta)
    assert np.array_equal(old, new)


@pytest.mark.parametrize(
    "repack",
    [
        lambda tiles: tiles.T,
        lambda tiles: tiles[::-1],
        lambda tiles: np.roll(tiles, 128, 0),  # as swapping gate and up does
        lambda tiles: tiles.reshape(8, 32, 256).transpose(0, 2, 1),
        lambda tiles: tiles * 0,
    ],
)
def test_weights_that_were_repacked_are_noticed(repack):
    old, new = versions(0, 256 * 256, 0)
    repacked = repack(old.view(np.uint16).reshape(256, 256)).flatten().view(np.uint8)
    assert not patch(repacked, delta_of(old, new))


def swap_rows(words):
    words[[0, 5]] = words[[5, 0]]


def move_a_unit(words):
    words[0, 0] += np.uint64(1)
    words[1, 0] -= np.uint64(1)


def flip_two_signs(words):
    words[:2, 0] ^= np.uint64(1 << 63)


@pytest.mark.parametrize("change", [swap_rows, move_a_unit, flip_two_signs])
@pytest.mark.parametrize("row_words", [1, 1021, 1024])
def test_changes_that_cancel_in_a_sum_are_noticed(change, row_words):
    old, new = versions(0, 4 * row_words * 64, 0)
    change(old.view(np.uint64).reshape(-1, row_words))
    assert not patch(old, delta_of(new.copy(), new))


@given(st.binary(max_size=40), st.integers(0, 40))
def test_a_damaged_delta_is_rejected_or_harmless(damage, at):
    old, new = versions(0, 2000, 0.01)
    delta = delta_of(old, new).tobytes()
    for damaged in delta[:at] + damage + delta[at + len(damage) :], damage:
        data = old.copy()
        assert not patch(data, np.frombuffer(damaged, np.uint8)) or np.array_equal(data, new)


@pytest.mark.parametrize(
    ("bytes_a_second", "share", "pays"),
    [(1e8, 0.01, True), (1e8, 0.45, False), (1e9, 0.01, True), (1e9, 0.2, False), (2e10, 0, False)],
)
def test_the_choice_follows_the_network_and_the_changes(bytes_a_second, share, pays):
    encoder = Encoder(always=False)
    encoder.observe(1, int(bytes_a_second))
    assert (delta_of(*versions(0, 10**6, share), encoder) is not None) == pays
    assert (encoder._histories["key"].copy is not None) == pays


def along_a_chain(rank):
    """Rank 2, in the middle, loses its weights once, and then rank 3 in every run."""
    torch.manual_seed(0)
    truth = torch.randn(200, 500)
    own = truth if rank == 0 else torch.zeros(500, 200, dtype=torch.bfloat16).T
    sync = WeightSync(
        **{"receive" if rank else "send": {"a": own}}, bucket_size=50_000, deltas=True
    )
    sent = []
    for step in range(9):
        truth.view(-1)[step::200] += 1
        if (rank, step) == (2, 2) or (rank == 3 and step >= 4):
            own.zero_()
        sync.run()
        assert torch.equal(own.bfloat16(), truth.bfloat16())
        sent.append(round(sync.bytes_sent / 200_000))
    return sent


def test_only_a_receiver_that_missed_a_version_is_sent_the_whole():
    assert fork(4, along_a_chain) == [[3, 0, 1, 0, 1, 1, 1, 1, 1]] * 4


def unchanged(rank):
    sent = []
    for machine in "the same", f"number {rank}":
        shared_memory.machine_id = lambda machine=machine: machine
        sync = WeightSync(**{"receive" if rank else "send": {"a": torch.ones(50_000)}})
        for _ in range(2):
            sync.run()
        sent.append(round(sync.bytes_sent / 200_000))
    return sent


def test_by_default_deltas_are_sent_only_between_machines():
    assert fork(2, unchanged) == [[1, 0]] * 2
