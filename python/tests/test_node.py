"""Planning once per node, with real processes and a binary that keeps count."""

import gc
import multiprocessing
import os
import resource
import signal
import stat
from pathlib import Path

import pytest

from lockstep import PackedSampler
from support import all_ranks, every_token, make_lengths, tokens_served

LENGTHS = make_lengths(300, seed=71)
fork = multiprocessing.get_context("fork")


def run_all(target, count):
    processes = [fork.Process(target=target, args=(i,), daemon=True) for i in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_ranks_share_one_run_of_the_planner_and_leave_nothing(temporary, tmp_path, wrap_binary):
    wrap_binary(f'tee -a {tmp_path}/requests | "$real" "$@"')
    barrier, results, kept = fork.Barrier(4), fork.Queue(), []

    def rank(number):
        kept.append(PackedSampler(LENGTHS, 64, 4, number))  # alive until the process exits
        results.put(list(kept[0]))
        barrier.wait(60)

    assert run_all(rank, 4) == [0] * 4
    assert tokens_served(b for _ in range(4) for b in results.get()) == every_token(LENGTHS)
    assert (tmp_path / "requests").read_bytes().count(b'"call": "epoch"') == 1
    assert list(temporary.iterdir()) == []


def test_keeps_one_private_mapped_plan_at_a_time(temporary):
    sampler = PackedSampler(LENGTHS, 64)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        list(sampler)
        (directory,) = temporary.iterdir()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    if (maps := Path("/proc/self/maps")).exists():
        assert str(directory) in maps.read_text()
    del sampler
    assert list(temporary.iterdir()) == []


def test_a_rank_killed_while_planning_holds_nobody_up(temporary, tmp_path, wrap_binary):
    wrap_binary(f'mkdir {tmp_path}/first 2>/dev/null && kill -9 $PPID || exec "$real" "$@"')
    exits = run_all(lambda rank: list(PackedSampler(LENGTHS, 64, 3, rank)), 3)
    assert sorted(exits) == [-signal.SIGKILL, 0, 0]
    assert list(temporary.iterdir()) == []


def test_what_a_killed_job_leaves_goes_with_the_next(temporary):
    def die(_):
        sampler = PackedSampler(LENGTHS, 64)
        os.kill(os.getpid(), signal.SIGKILL)
        return sampler

    run_all(die, 1)
    (stale,) = temporary.iterdir()
    sampler = PackedSampler(LENGTHS, 65)
    assert not stale.exists()
    assert tokens_served(sampler) == every_token(LENGTHS)


def test_concurrent_jobs_do_not_disturb_each_other(temporary):
    expected = {seed: list(PackedSampler(LENGTHS, 64, seed=seed)) for seed in range(3)}

    def job(number):
        for turn in range(25):
            seed = (number * turn) % 3
            assert list(PackedSampler(LENGTHS, 64, seed=seed)) == expected[seed]

    assert run_all(job, 4) == [0] * 4
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize("trap", ["link", "writable directory", "file"])
def test_does_not_trust_a_directory_that_others_could_have_filled(temporary, tmp_path, trap):
    samplers = all_ranks(LENGTHS, 64, 2)
    expected = list(samplers[0])
    (name,) = temporary.iterdir()
    del samplers
    gc.collect()

    planted = tmp_path / "planted" if trap == "link" else name
    if trap == "file":
        name.touch()
    else:
        (planted / "ready").mkdir(parents=True)
        (planted / "ready" / "plan").write_text("not a plan")
        name.symlink_to(planted) if trap == "link" else name.chmod(0o777)

    assert list(PackedSampler(LENGTHS, 64, 2, 0)) == expected
    assert list(temporary.iterdir()) == [name]


def test_a_refusal_leaves_nothing(temporary):
    with pytest.raises(ValueError, match="exceed"):
        PackedSampler(LENGTHS, 8)
    assert list(temporary.iterdir()) == []


def test_a_removed_temporary_directory_is_survived(temporary):
    expected = list(PackedSampler(LENGTHS, 64))
    temporary.rmdir()
    assert list(PackedSampler(LENGTHS, 64)) == expected


def test_a_full_temporary_directory_is_survived(temporary):
    expected = list(PackedSampler(LENGTHS, 64))

    def job(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert list(PackedSampler(LENGTHS, 64)) == expected

    assert run_all(job, 2) == [0, 0]
    assert list(temporary.iterdir()) == []


def test_a_crash_of_the_binary_is_not_blamed_on_the_input(wrap_binary):
    wrap_binary("kill -9 $$")
    with pytest.raises(RuntimeError, match=r"ended with status -9 .*\nhint: .*out of memory"):
        PackedSampler(LENGTHS, 64)


def test_another_protocol_is_refused(wrap_binary):
    wrap_binary("""echo '{"protocol": 1}'""")
    with pytest.raises(RuntimeError, match="speaks protocol 1, not 2"):
        PackedSampler(LENGTHS, 64)
