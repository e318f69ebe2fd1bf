"""`Channel` between real ranks, over both transports."""

import os
import random
import time

import pytest
import torch

import sparsetensor as st
from sparsetensor.pipeline import Channel
from sparsetensor.pipeline.p2p import envelopes
from sparsetensor.pipeline.p2p.link import Outcome
from tests.pipeline.p2p.messages import assert_same_bits, awkward_message
from tests.processes import run_over, run_python, tcp_bytes_received
from tests.reference import DEVICE


def every_kind_of_tensor_goes_round_a_ring(channel):
    def message_of(rank):
        torch.manual_seed(rank)
        return awkward_message(), torch.randn(9000).relu().to(DEVICE)

    before, after = (channel.rank - 1) % 3, (channel.rank + 1) % 3
    for _ in range(2):
        sent = channel.send(message_of(channel.rank), after)
        received = channel.receive(before).wait()
        assert_same_bits(received, message_of(before))
        assert received[1].device.type == DEVICE.type
        sent.wait()


def messages_keep_their_order_and_the_first_to_arrive_wins(channel):
    if channel.rank == 0:
        late, early = channel.receive(1), [channel.receive(2) for _ in range(50)]
        assert channel.wait_any([late, early[0]]) is early[0] and not late.done()
        assert [len(request.wait()) for request in early[::-1]] == [n * n * 20 for n in range(50)][::-1]
        channel.send("now", 1)
        assert late.wait() == "late"
    elif channel.rank == 1:
        assert channel.receive(0).wait() == "now"
        channel.send("late", 0)
    else:
        for n in range(50):
            channel.send(torch.ones(n * n * 20), 0)


def bytes_are_counted_and_a_mask_goes_once_to_each_peer(channel):
    torch.manual_seed(0)
    sparse = st.SparseTensor.from_dense(torch.randn(512, 512), torch.rand(512, 512) < 0.1)
    if channel.rank:
        assert_same_bits(
            [channel.receive(0).wait() for _ in range(3)], [sparse, sparse * 2, sparse.to_dense()]
        )
        # To close now would make rank 0 answer a farewell, in the middle of its counting.
        assert channel.receive(0).wait() == "counted"
        return
    sizes = []
    for peer in (1, 2):
        for message in (sparse, sparse * 2, sparse.to_dense()):
            before = channel.bytes_sent
            channel.send(message, peer).wait()
            sizes.append(channel.bytes_sent - before - envelopes.SIZE - 4 * sparse.nnz)
    assert sizes == [4 + 512 * 512 // 8, 4, 512 * 512 // 8] * 2
    assert channel.bytes_dense == 6 * 4 * 512 * 512
    for peer in (1, 2):
        channel.send("counted", peer)


def runs_of_messages(seed):
    """Return messages in runs of one to four with the same shapes. The last run is ended by the farewell."""
    kinds = [
        lambda: torch.randn(2**18),
        lambda: torch.randn(2**18 + 1),
        lambda: (torch.randn(3), torch.empty(0), torch.randn(5000, 2).bfloat16().T),
        lambda: torch.randint(9, (1,), dtype=torch.uint8),
        lambda: (True, torch.randn(2)),
        lambda: (1, torch.randn(2)),
        lambda: [torch.randn(4) for _ in range(30)],  # Its description outgrows the envelope.
        lambda: st.SparseTensor.from_dense(torch.randn(64, 64), torch.eye(64, dtype=torch.bool)),
        lambda: torch.randn(2**17) * (torch.arange(2**17) % 4 == 0),
        lambda: "no tensor",
    ]
    torch.manual_seed(seed)
    choose = random.Random(seed)
    runs = [(kind, choose.randint(1, 4)) for kind in choose.sample(3 * kinds, 3 * len(kinds))]
    return [kind() for kind, length in [*runs, (kinds[0], 3)] for _ in range(length)]


def runs_of_one_shape_may_end_at_any_time(channel):
    if channel.rank == 2:
        return
    peer = 1 - channel.rank
    own, theirs = runs_of_messages(channel.rank), runs_of_messages(peer)
    for asked in ("before", "in turn", "after"):
        requests = [channel.receive(peer) for _ in theirs] if asked == "before" else []
        for number in range(max(len(own), len(theirs))):
            if asked == "in turn" and number < len(theirs):
                requests.append(channel.receive(peer))
            if number < len(own):
                channel.send(own[number], peer).wait()
        requests += [channel.receive(peer) for _ in theirs] if asked == "after" else []
        received = [request.wait() for request in requests]
        assert_same_bits(received, theirs)
        assert [repr(m[0]) for m in received if type(m) is tuple and len(m) == 2] == [
            repr(m[0]) for m in theirs if type(m) is tuple and len(m) == 2
        ]  # True equals 1.
    if channel.rank == 0:
        with pytest.raises(ConnectionError, match="rank 1 has exited"):
            channel.receive(1).wait()


def a_bad_call_changes_nothing_and_a_timeout_names_the_peer(channel):
    for peer in (channel.rank, 3, -1, "1"):
        with pytest.raises(ValueError, match="has no peer"):
            channel.send(1, peer)
    if channel.rank == 0:
        with pytest.raises(TypeError, match="a set cannot travel"):
            channel.send([torch.ones(3), {1}], 1)
        request, channel.timeout = channel.receive(1), 0.05
        with pytest.raises(TimeoutError, match=r"rank 0 waited 0\.05 s for a message from rank 1"):
            request.wait()
        channel.timeout = 100
        channel.send("wake", 1)
        assert request.wait() == "woken"
    elif channel.rank == 1:
        assert channel.receive(0).wait() == "wake"
        channel.send("woken", 0)


def a_peer_that_has_closed_or_failed_is_named(channel):
    if channel.rank == 0:
        assert channel.receive(1).wait() == "last words"
        with pytest.raises(ConnectionError, match="rank 1 has exited"):
            channel.receive(1).wait()
        channel.send("fail", 2)
        with pytest.raises(ConnectionError, match="rank 2 failed: KeyError: 'lost'"):
            channel.receive(2).wait()
    elif channel.rank == 1:
        channel.send("last words", 0)
    else:
        with pytest.raises(KeyError), channel:
            channel.receive(0).wait()
            raise KeyError("lost")


def a_malformed_message_is_refused(channel):
    if channel.rank == 0:
        with pytest.raises(ValueError, match="malformed message from rank 1: its bitmask does not fit"):
            channel.receive(1).wait()
        with pytest.raises(ValueError, match="malformed message from rank 2: it is not a sparsetensor"):
            channel.receive(2).wait()
    elif channel.rank == 1:
        lie = [["tensor", 0], [["float32", [64], [1], False, ["nonzeros", 1]]], []]
        channel._link(0).send(lie, Outcome(), [torch.tensor([-1]), torch.ones(1)])
    else:
        channel._link(0)  # It will answer rank 0's farewell.
        channel._transport.send(0, [torch.ones(envelopes.SIZE, dtype=torch.uint8)])


CHECKS = [
    every_kind_of_tensor_goes_round_a_ring,
    messages_keep_their_order_and_the_first_to_arrive_wins,
    bytes_are_counted_and_a_mask_goes_once_to_each_peer,
    runs_of_one_shape_may_end_at_any_time,
    a_bad_call_changes_nothing_and_a_timeout_names_the_peer,
    a_peer_that_has_closed_or_failed_is_named,
    a_malformed_message_is_refused,
]


def all_checks(rank, transport):
    """Run all checks in one job, since starting ranks takes longer than they do."""
    for check in CHECKS:
        with Channel(transport, timeout=100) as channel:
            assert (channel.rank, channel.size) == (rank, 3)
            check(channel)


@pytest.mark.parametrize("transport", ["torch", "mpi"])
def test_three_ranks(transport):
    run_over(transport, all_checks, transport, world=3, select_gpu=False)


def over_two_gigabytes(rank, transport):
    length = 2**31 + 4099
    with Channel(transport) as channel:
        if rank == 0:
            message = torch.full((length,), 7, dtype=torch.uint8)
            message[:: 2**20], message[-1] = torch.arange(2049).to(torch.uint8), 9
            channel.send(message, 1).wait()
            assert channel.bytes_sent == length + envelopes.SIZE
        else:
            message = channel.receive(0).wait()
            assert len(message) == length and message[-2:].tolist() == [7, 9]
            assert torch.equal(message[:: 2**20], torch.arange(2049).to(torch.uint8))


@pytest.mark.slow
@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12e9, reason="needs 5 GB")
@pytest.mark.parametrize("transport", ["torch", "mpi"])
def test_a_message_of_over_two_gigabytes(transport):
    run_over(transport, over_two_gigabytes, transport)


def counted_by_linux(rank):
    with Channel() as channel:
        torch.distributed.barrier()
        before = tcp_bytes_received()
        torch.distributed.barrier()
        if rank == 0:
            channel.send(torch.randn(2**20).where(torch.rand(2**20) < 0.1, 0), 1)
            channel.send(channel.bytes_sent, 1)
        else:
            # The caller only sleeps: the message still arrives.
            request = channel.receive(0)
            while not request.done():
                time.sleep(0.01)
            claimed = channel.receive(0).wait()
            assert claimed <= tcp_bytes_received() - before <= min(1.01 * claimed, 0.15 * 4 * 2**20)


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="counts with Linux")
def test_the_count_is_what_the_sockets_carry():
    run_over("torch", counted_by_linux)


def test_one_process_needs_no_launcher_and_starts_no_mpi():
    source = """
        import sys, sparsetensor as st
        channel = st.pipeline.Channel()
        print(channel.rank, channel.size, "mpi4py" in sys.modules)
    """
    assert run_python(source).split() == ["0", "1", "False"]


@pytest.mark.parametrize("options", [{"transport": "nccl"}, {"timeout": 0}, {"cuda_aware": True}])
def test_a_wrong_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Channel(**options)
