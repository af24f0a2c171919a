"""An error on one rank reaches every rank in the same form, however the messages travel."""

import pytest
import torch.distributed as dist

from forked import error_of, fork
from lockstep._distributed import Channel, GroupCommunicator
from lockstep._weightsync.coordinator import Coordinator
from lockstep._weightsync.transport.group import control_transport


class BadRowError(ValueError):
    pass


def over_a_transport(group):
    return Coordinator(control_transport(group, 60))


def fail_in_each_way(rank, make):
    communicator = make(dist.group.WORLD)

    def fail_on_last_rank(error):
        def work():
            if rank == 2:
                raise error

        return error_of(lambda: communicator.together(work))

    def refuse(results):
        raise ValueError(f"cannot use {results}")

    errors = [
        fail_on_last_rank(BadRowError("row 3 is empty")),
        fail_on_last_rank(KeyError("labels")),
        error_of(lambda: communicator.coordinate(lambda: rank, refuse)),
    ]
    return errors, communicator.gather(lambda: 10 * rank)


@pytest.mark.parametrize("make", [GroupCommunicator, Channel, over_a_transport])
def test_an_error_keeps_its_kind_and_names_its_rank(make):
    errors, gathered = zip(*fork(3, fail_in_each_way, make), strict=True)
    refusal = "ValueError: cannot use [0, 1, 2]"
    assert errors[2] == ["BadRowError: row 3 is empty", "KeyError: 'labels'", refusal]
    assert errors[0] == errors[1]
    assert errors[0] == [
        "ValueError: on rank 2: row 3 is empty",
        "RuntimeError: on rank 2: KeyError: 'labels'",
        refusal,
    ]
    assert gathered == ([0, 10, 20],) * 3
