"""A `route` or `backend` block holds for its own thread, and for the work that this thread starts."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sparsetensor as st
from sparsetensor.backends import torch_backend
from sparsetensor.backends.overrides import Choices, forced_choices
from tests.processes import run_ranks


@pytest.mark.parametrize(
    ("block", "first", "second"), [(st.route, "dense", "sparse"), (st.backend, "torch", "cpu")]
)
def test_interleaved_blocks_of_two_threads_leave_the_defaults(block, first, second):
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:

        def seen():
            choices = [a.submit(forced_choices).result(), b.submit(forced_choices).result(), forced_choices()]
            return [getattr(one, block.__name__) for one in choices]

        in_a, in_b = block(first), block(second)
        a.submit(in_a.__enter__).result()
        b.submit(in_b.__enter__).result()
        assert seen() == [first, second, None]
        a.submit(in_a.__exit__, None, None, None).result()
        assert seen() == [None, second, None]
        b.submit(in_b.__exit__, None, None, None).result()
        assert seen() == [None, None, None]


def test_the_blocks_of_one_thread_may_end_in_any_order():
    def inside(block):
        with block:
            yield

    generators = [inside(st.route("dense")), inside(st.backend("torch")), inside(st.route("sparse"))]
    for generator in generators:
        next(generator)
    for generator, left in zip(generators, [("sparse", "torch"), ("sparse", None), (None, None)]):
        generator.close()
        assert forced_choices() == left


def test_a_block_may_end_on_another_thread():
    """A web server resumes a streaming generator on any thread of its pool."""
    block = st.route("dense")
    with st.backend("torch"), ThreadPoolExecutor(1) as pool:
        pool.submit(block.__enter__).result()
        block.__exit__(None, None, None)
        assert (pool.submit(forced_choices).result(), forced_choices()) == (Choices(), (None, "torch"))


def test_a_block_that_would_refuse_a_product_leaves_another_threads_alone():
    layer, x = st.sparsify(nn.Linear(8, 8), {"weight": torch.eye(8)}), torch.randn(2, 8)
    with st.backend("torch"), st.route("sparse"), ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(layer, x).result(), x * layer.weight.values() + layer.bias)
        with pytest.raises(RuntimeError, match="needs the 'cpu' or the 'triton' backend"):
            layer(x)


def test_backward_follows_the_block_on_autograds_own_threads():
    """On the CPU, autograd moves to a thread of its own once backward passes are nested 60 deep."""
    seen = []

    def nested(x, depth):
        if depth:
            return checkpoint(nested, x, depth - 1, use_reentrant=True)
        if (y := 2 * x).requires_grad:
            y.register_hook(lambda grad: seen.append((threading.get_ident(), forced_choices())))
        return y

    with st.route("dense"), st.backend("torch"):
        nested(torch.ones(1, requires_grad=True), 64).backward()
    with st.route("sparse"):
        nested(torch.ones(1, requires_grad=True), 64).backward()
    threads, choices = zip(*seen)
    assert choices == (("dense", "torch"), ("sparse", None)) and threading.get_ident() not in threads


def _exchange_and_send(rank):
    for state, hook in [
        (st.distributed.PackedState(), st.distributed.packed_allreduce_hook),
        (st.distributed.TopKState(density=0.5), st.distributed.topk_hook),
    ]:
        ddp = DistributedDataParallel(st.sparsify(nn.Linear(8, 8), {"weight": torch.eye(8)}))
        ddp.register_comm_hook(state, hook)
        loss = ddp(torch.randn(2, 8)).sum()
        with (
            st.backend("torch"),
            mock.patch.object(torch_backend, "scatter", wraps=torch_backend.scatter) as spy,
        ):
            loss.backward()
        assert spy.call_count == 2  # DDP fills its bucket with one, and the hook makes the other.

    seen, mark, message = [], torch_backend.mark, torch.eye(512)

    def noting_mark(*args):
        seen.append(threading.current_thread().name)
        mark(*args)

    with st.pipeline.Channel(device="cpu") as channel, mock.patch.object(torch_backend, "mark", noting_mark):
        channel._last_staged = Future()  # As after a GPU's tensor, so that the send is queued behind that.
        with st.backend("torch"):
            sent = channel.send(message, peer=1 - rank)
        assert torch.equal(channel.receive(peer=1 - rank).wait(), message)
        sent.wait()
        assert seen == ["sparsetensor staging_0"]
        assert channel._staging_thread.submit(forced_choices).result() == Choices()


def test_collectives_callbacks_and_a_channels_thread_follow_the_block():
    run_ranks(_exchange_and_send)
