"""All transports keep the same promises, and sockets let no stranger in."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from forked import error_of, fork
from lockstep._weightsync.coordinator import Coordinator
from lockstep._weightsync.transport import diagnosis, shared_memory
from lockstep._weightsync.transport.group import control_transport
from lockstep._weightsync.transport.sockets import SocketTransport


def over_sockets(timeout):
    rank, size = dist.get_rank(), dist.get_world_size()
    sockets, addresses = SocketTransport(rank, size, "secret", timeout, "127.0.0.1"), [None] * size
    dist.all_gather_object(addresses, sockets.listen())
    sockets.connect({peer: addresses[peer] for peer in range(size) if peer != rank})
    return sockets


def over_gloo(timeout):
    return control_transport(dist.group.WORLD, timeout)


def over_shared_memory(timeout):
    transport, addresses = over_gloo(timeout), [None] * dist.get_world_size()
    dist.all_gather_object(addresses, transport.listen())
    peers = {peer: address for peer, address in enumerate(addresses) if peer != transport.rank}
    transport.connect(peers)
    assert transport._local.neighbours == peers.keys()
    return transport


def without_access_to_one_file(timeout):
    """Rank 2 is as another user's process, which may not open the files of the others."""
    if dist.get_rank() == 2:
        shared_memory._open_file = lambda *_: None
    transport = over_shared_memory(timeout)
    assert [*transport._local._pair_buffers] == [[1], [0], []][transport.rank]
    return transport


def around_a_ring(rank, make):
    diagnosis.CHECK_IN_SECONDS = 1
    transport, sizes = make(60), [1, 20_000_000, 3]  # more than any socket holds
    going = [torch.full([n], rank + i, dtype=torch.uint8) for i, n in enumerate(sizes)]
    coming = [torch.zeros(n, dtype=torch.uint8) for n in sizes]
    before, after = (rank - 1) % 3, (rank + 1) % 3
    transport.exchange([(after, each) for each in going], [(before, each) for each in coming])
    assert [each.unique().tolist() for each in coming] == [[before + i] for i in range(3)]
    assert Coordinator(transport).coordinate(lambda: rank, lambda ranks: ranks[::-1]) == 2 - rank

    def break_off():
        with transport.guard():
            transport.exchange([], [(before, coming[0])]) if rank else 1 / 0

    broken, transport = error_of(break_off), make(60)
    (getattr(transport, "_local", None) or transport)._timeout = 0.5
    late = error_of(break_off) if rank == 2 else None
    dist.barrier()  # which shows that the user's group is whole
    return broken.partition(":")[0], late


@pytest.mark.parametrize(
    "make", [over_sockets, over_gloo, over_shared_memory, without_access_to_one_file]
)
def test_buffers_arrive_in_order_and_failures_reach_every_rank(make):
    kinds, (*_, late) = zip(*fork(3, around_a_ring, make), strict=True)
    assert kinds == ("ZeroDivisionError", "ConnectionError", "ConnectionError")
    assert "rank 2 waited 0.5 s for rank 1" in late


def test_a_forked_child_does_not_keep_its_parents_connections_open():
    host, peer = (
        SocketTransport(0, 2, "secret", 30, "127.0.0.1"),
        SocketTransport(1, 2, "secret", 30),
    )
    peer.connect({0: host.listen()})
    host.connect({1: None})
    if (child := os.fork()) == 0:
        os._exit(host._peers[1].fileno() != -1)
    assert os.waitpid(child, 0)[1] == 0
    assert host.intact
    assert peer.intact


@given(st.lists(st.binary(max_size=50) | st.just(b"\0\0\0\1" + b"x" * 32), max_size=5))
def test_only_a_peer_with_the_secret_is_admitted(greetings):
    host, peer = (
        SocketTransport(0, 2, "secret", 30, "127.0.0.1"),
        SocketTransport(1, 2, "secret", 30),
    )
    impostor, address = SocketTransport(1, 2, "guess", 30), host.listen()
    with contextlib.ExitStack() as stack:
        listening = stack.enter_context(ThreadPoolExecutor()).submit(host.connect, {1: None})
        for greeting in greetings:
            stack.enter_context(socket.create_connection(address)).sendall(greeting)
        impostor.connect({0: address})
        peer.connect({0: address})
        listening.result()
    got = torch.zeros(1, dtype=torch.uint8)
    peer.exchange([(0, got + 7)], [])
    host.exchange([], [(1, got)])
    assert got == 7
    with pytest.raises(ConnectionError, match="lost its connection"):
        impostor.exchange([], [(0, got)])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
