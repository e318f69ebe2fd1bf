"""Real ranks whose GPUs, and NCCL, are stand-ins. No rank selects its device by itself."""

import os
import threading
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import sparsetensor as st
from sparsetensor.pipeline import Channel, Pipeline, batches
from sparsetensor.pipeline.p2p import trees
from sparsetensor.tensor.pattern import Pattern
from tests.pipeline.models import Twins, language_model, perceptron, rows, sentences
from tests.pipeline.p2p.messages import assert_same_bits, awkward_message
from tests.pipeline.p2p.strict_nccl import strict_nccl
from tests.processes import run_over
from tests.recording_cuda import recording_cuda
from tests.reference import assert_close

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests use the real one")
# Two ranks share a GPU, one has its own, and one has none.
MIXED = ["cuda:1", "cuda:1", "cuda:2", "cpu"]


def everyone_sends_to_everyone_at_once(channel, rounds=6):
    """Return the bytes of GPU tensors that went to each peer. Sizes differ, so no two can be mistaken."""

    def message(source, target, turn):
        torch.manual_seed(100 * source + 10 * target + turn)
        return torch.randn(50 + 100 * source + 10 * target + turn), torch.arange(3), torch.randn(turn)

    peers = [peer for peer in range(channel.size) if peer != channel.rank]
    sends = []
    for turn in range(rounds):
        for peer in peers:
            large, on_host, small = message(channel.rank, peer, turn)
            sends.append(channel.send((large.to(channel.device), on_host, small.to(channel.device)), peer))
    for peer in peers:
        for turn in range(rounds):
            received = channel.receive(peer).wait()
            assert received[1].is_cpu and received[0].device in (channel.device, torch.device("cpu"))
            assert_same_bits(received, message(peer, channel.rank, turn))
    for request in sends:
        request.wait()
    return {
        peer: sum(part.nbytes for turn in range(rounds) for part in message(channel.rank, peer, turn)[::2])
        for peer in peers
    }


def every_form_arrives_on_the_gpu(channel):
    torch.manual_seed(0)
    tree, tensors = trees.flatten(awkward_message())
    message = trees.unflatten(tree, [tensor.to(channel.device) for tensor in tensors])
    sent = channel.send(message, (channel.rank + 1) % channel.size)
    received = channel.receive((channel.rank - 1) % channel.size).wait()
    assert {tensor.device for tensor in trees.tensors_in(received)} == {channel.device}
    assert_same_bits(received, message)
    sent.wait()


def sent_by(groups):
    sizes = {}
    for name, peer, nbytes in (transfer for group in groups for transfer in group.transfers):
        if name == "send":
            sizes[peer] = sizes.get(peer, 0) + nbytes
    return sizes


def assert_kept_to(cuda, device):
    """No other GPU worked or was a helper thread's current one, and no stream ran ahead of its data."""
    assert {call.stream.device for call in cuda.calls if call.stream} <= {device}
    main = threading.current_thread().name
    assert not [call for call in cuda.calls if call.thread != main and call.current_device != device]
    assert not cuda.races, cuda.races


def gpu_payloads_take_nccl_in_an_order_that_cannot_deadlock(rank, cuda, groups):
    with Channel(device="cuda", timeout=100) as channel:
        assert everyone_sends_to_everyone_at_once(channel) == sent_by(groups)
        assert not cuda.named("pin")
        every_form_arrives_on_the_gpu(channel)
    for group in groups:  # Each of a pair's communicators carries one direction.
        calls = {(name, peer) for name, peer, _ in group.transfers}
        assert len(calls) == len({peer for _, peer in calls}) == 3 and group.aborted
    assert_kept_to(cuda, torch.device("cuda", rank))


def a_shared_gpu_and_a_cpu_go_through_the_host(rank, cuda, groups):
    with Channel(device=MIXED[rank], timeout=100) as channel:
        sizes = everyone_sends_to_everyone_at_once(channel, rounds=2)
    assert sent_by(groups) == {peer: sizes[peer] for peer in [[2], [2], [0, 1], []][rank]}
    assert_kept_to(cuda, torch.device(MIXED[rank]))


def receives_do_not_wait_for_what_a_send_waits_for(rank, cuda, groups):
    with Channel(device="cuda", timeout=100) as channel:
        sparse = st.SparseTensor.from_dense(torch.randn(99), torch.rand(99) < 0.01 * (rank + 1))
        sparse, computed = sparse.to(channel.device), torch.cuda.current_stream(channel.device)
        channel.send(sparse, rank ^ 1).wait()
        channel.receive(rank ^ 1).wait()
    waiting = {call.stream for call in cuda.calls if "staging" in call.thread and call.stream}
    receiving = {call.stream for call in cuda.calls if "gloo" in call.thread and call.stream}
    assert waiting and all(stream.seen[computed] for stream in waiting)
    assert receiving and not any(stream.seen[computed] for stream in receiving)
    # The values, the indices and their table were made on another stream than the one that will read them.
    assert [call.stream for call in cuda.named("record_stream")] == [computed] * 3


def train(transport, stages, device, **options):
    grid = {"transport": transport, "stages": stages, "device": device}
    with Twins(language_model(tied=True), grid, F.cross_entropy, microbatches=3, **options) as both:
        for length in (4, 2):
            both.zero_grad()
            both.step(*sentences(10, length))


def replicas_and_ties_sum_over_nccl(rank, cuda, groups):
    train("torch", 2, "cuda")
    assert [{name for name, *_ in group.transfers} for group in groups[2:]] == [{"allreduce"}] * 2
    assert set(sent_by(groups)) == {rank ^ 1} | ({rank + 2} if rank < 2 else set())
    assert_kept_to(cuda, torch.device("cuda", rank))


def stages_may_share_a_gpu_or_have_none(rank, cuda, groups):
    train("torch", 2, MIXED[rank])
    train("torch", 4, MIXED[::-1][rank])


def the_device_is_the_stages(rank, cuda, groups, transport="torch"):
    """The layers are on another GPU than the rank's number suggests, and the third stage has no tensor."""
    own = torch.device("cuda", [3, 0, 2, 1][rank])
    model, (inputs, targets) = perceptron(), rows(8)
    expected = F.mse_loss(model(inputs), targets)
    pipe = Pipeline(model.to(own), F.mse_loss, split=[2, 3, 4], transport=transport, timeout=100)
    cuda.calls.clear()
    assert_close(pipe.step(inputs, targets), expected)
    pipe.close()
    assert {call.current_device for call in cuda.calls} == {own}
    assert_kept_to(cuda, own)


class Thinned(nn.Module):
    """Passes on a SparseTensor, whose mask no other stage has."""

    def __init__(self, density):
        super().__init__()
        keep = torch.rand(40, 40) < density
        self.register_buffer("extra", st.SparseTensor.from_dense(torch.randn(40, 40), keep))
        self.linear = st.sparsify(nn.Linear(12, 12), {"weight": torch.rand(12, 12) < 0.5})

    def forward(self, x, extra=None):
        return self.linear(x) + (0 if extra is None else extra.sum()), self.extra * 2


def no_pattern_is_made_or_moved_after_the_first_step(rank, cuda, groups):
    factories = [lambda density=density: Thinned(density) for density in (0.01, 0.5, 0.2, 0.2)]
    for stages in (4, 2):
        loss_fn = lambda output, targets: F.mse_loss(output[0], targets)  # noqa: E731
        options = {"stages": stages, "device": "cuda", "microbatches": 2, "timeout": 100}
        pipe = Pipeline(factories, loss_fn, ties=[("0.linear.weight", "3.linear.weight")], **options)
        optimizer = torch.optim.AdamW(pipe.parameters())
        for step in range(2):
            with mock.patch.object(Pattern, "__init__", autospec=True, side_effect=Pattern.__init__) as made:
                optimizer.zero_grad()
                pipe.step(*rows(4, torch.float32))
                optimizer.step()
                count = made.call_count
                made.reset_mock()  # It holds the patterns.
            assert step == 0 or count == 0
        pipe.close()


def a_failure_aborts_every_communicator(rank, cuda, groups):
    def fail(*_):
        if rank == 1:
            raise ArithmeticError("planted")

    model = perceptron()
    model[-1].register_forward_hook(fail)
    model[2].register_forward_hook(fail)
    model[6].weight = model[0].weight
    pipe = Pipeline(model, F.mse_loss, device="cuda", microbatches=1, split=[2, 4, 6], timeout=100)
    with pytest.raises((ArithmeticError, ConnectionError), match="planted"):
        pipe.step(*rows(8))
    assert len(groups) == 2 + (rank in (0, 3)) and all(group.aborted for group in groups)


TORCH_CHECKS = [
    gpu_payloads_take_nccl_in_an_order_that_cannot_deadlock,
    a_shared_gpu_and_a_cpu_go_through_the_host,
    receives_do_not_wait_for_what_a_send_waits_for,
    replicas_and_ties_sum_over_nccl,
    stages_may_share_a_gpu_or_have_none,
    the_device_is_the_stages,
    no_pattern_is_made_or_moved_after_the_first_step,
    a_failure_aborts_every_communicator,
]


def all_torch_checks(rank):
    """Run all checks in one job, since starting ranks takes longer than they do."""
    for check in TORCH_CHECKS:
        torch.manual_seed(0)
        with recording_cuda(devices=4) as cuda, strict_nccl(cuda) as groups:
            check(rank, cuda, groups)
        dist.barrier()
    with recording_cuda(devices=4) as cuda:  # The default group has no NCCL, so nothing may use it.
        train("torch", 2, "cuda")
        assert_kept_to(cuda, torch.device("cuda", rank))


@without_a_gpu
def test_over_torch():
    run_over("torch", all_torch_checks, world=4, select_gpu=False)


@contextmanager
def gpus_under_mpi(*, library_says):
    """Record each buffer that MPI is given, as "MPI message" or "MPI sum". One on the host has no stream."""
    from mpi4py import MPI

    from sparsetensor.pipeline.p2p import mpi_support, mpi_transport

    describe = mpi_transport._mpi_buffer

    def recorded(tensor, datatype=MPI.BYTE):
        call = cuda.note("MPI message" if datatype == MPI.BYTE else "MPI sum", tensor)
        if not cuda.is_written(tensor):  # MPI knows no streams.
            cuda.races.append(call)
        return describe(tensor, datatype)

    answer = mpi_support._library_answer if library_says == "the truth" else lambda: library_says
    torch.manual_seed(0)
    with (
        recording_cuda(devices=4) as cuda,
        mock.patch.object(mpi_transport, "_mpi_buffer", recorded),
        mock.patch.object(mpi_support, "_library_answer", answer),
    ):
        yield cuda


def all_mpi_checks(rank):
    del os.sched_yield  # As on Windows.
    from mpi4py import MPI

    from sparsetensor.pipeline.p2p import mpi_support

    own, real = torch.device("cuda", rank), MPI.Get_library_version()
    assert mpi_support._library_answer() is False  # Both libraries have the query, and there is no GPU.
    with gpus_under_mpi(library_says=None):  # A library without the query is trusted with messages alone.
        assert mpi_support.gpu_support() is mpi_support.GpuSupport.MESSAGES
    for library_says, version, expected in [
        ("the truth", real, set()),
        (True, "Open MPI v5.0.8", {"MPI message"}),
        (True, real, {"MPI message"} if "Open MPI" in real else {"MPI message", "MPI sum"}),
    ]:
        with (
            gpus_under_mpi(library_says=library_says) as cuda,
            mock.patch.object(MPI, "Get_library_version", mock.Mock(return_value=version)),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always", RuntimeWarning)
            train("mpi", 2, "cuda", cuda_aware=True)
        assert ["takes no GPU memory" in str(warning.message) for warning in caught] == [True] * (
            not expected
        )
        assert cuda.named("MPI sum")
        assert {call.name for call in cuda.named("MPI message", "MPI sum") if call.stream} == expected
        assert_kept_to(cuda, own)
    with gpus_under_mpi(library_says=True) as cuda:
        with Channel("mpi", device="cuda", cuda_aware=True, timeout=100) as channel:
            every_form_arrives_on_the_gpu(channel)
        assert {call.current_device for call in cuda.named("MPI message")} == {own} and not cuda.races
    with gpus_under_mpi(library_says=True) as cuda:
        the_device_is_the_stages(rank, cuda, [], "mpi")
        assert not any(call.stream for call in cuda.named("MPI message"))


@pytest.mark.slow
@without_a_gpu
def test_over_mpi():
    run_over("mpi", all_mpi_checks, world=4)


@without_a_gpu
def test_class_weights_are_summed_on_the_host_since_some_devices_lack_float64():
    with recording_cuda() as cuda:
        loss_fn = nn.CrossEntropyLoss(torch.tensor([0.5, 2.0], device="cuda"))
        weight = batches.default_loss_weight(loss_fn)(torch.tensor([1, -100, 0, 1], device="cuda"))
        assert float(weight) == 4.5 and not cuda.named("sum")


def over_real_nccl(rank):
    with Channel(device="cuda", timeout=100) as channel:
        assert channel.device == torch.device("cuda", rank) and channel._transport.is_direct(rank ^ 1)
        everyone_sends_to_everyone_at_once(channel, rounds=50)
        every_form_arrives_on_the_gpu(channel)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_over_real_nccl():
    run_over("torch", over_real_nccl, world=4 if torch.cuda.device_count() >= 4 else 2, select_gpu=False)
