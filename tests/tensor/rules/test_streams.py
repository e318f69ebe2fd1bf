"""Packed tensors on several streams, and on their way between a GPU and the host."""

import pytest
import torch
from torch import nn

import sparsetensor as st
from tests import architectures
from tests.pattern_work import pattern_work
from tests.recording_cuda import recording_cuda
from tests.reference import DEVICE, assert_equal, assert_matches, pair, random_mask, twins

needs_a_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


@pytest.fixture
def cuda():
    with recording_cuda() as cuda:
        yield cuda


@pytest.fixture
def recorded(cuda, monkeypatch):
    """A list that gains the address and the stream of each `record_stream` of a plain tensor."""
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "record_stream", lambda t, stream: calls.append((t.data_ptr(), stream)))
        yield calls


@pytest.mark.parametrize("uses", [1, 2])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_gradients_values_are_recorded_on_the_stream_that_reads_them(recorded, uses, has_gradient):
    layer = st.sparsify(nn.Linear(8, 8, bias=False), {"weight": torch.eye(8)}).cuda(1)
    x = torch.randn(2, 8, device="cuda:1")
    if has_gradient:
        layer(x).sum().backward()
    outputs, produced = [layer(x) for _ in range(uses)], []
    for output in outputs:
        # It keeps the values, and so their address, but not the wrapper, which autograd may then take.
        output.grad_fn.register_hook(lambda grads, _: produced.append(grads[1]._packed.values))
    recorded.clear()
    with torch.cuda.stream(consumer := torch.cuda.Stream("cuda:1")):
        sum(outputs).sum().backward()
    assert len(produced) == uses and {(values.data_ptr(), consumer) for values in produced} <= set(recorded)


def test_nothing_is_recorded_outside_backward(recorded):
    tensor = pair((8, 8), device="cuda")[0]
    tensor.detach().add_(tensor + tensor)
    assert not recorded


@pytest.mark.parametrize("density", [0.01, 0.5], ids=["indices", "bitmask"])
def test_record_stream_covers_the_values_and_the_mask(recorded, density):
    tensor = pair((64, 64), density, device="cuda")[0]
    torch.ops.aten.record_stream(tensor, torch.Stream(device="cpu"))
    storage = tensor._packed
    memory = storage.values, storage.pattern.code, storage.pattern.block_starts
    assert [address for address, _ in recorded] == [part.data_ptr() for part in memory]


def test_offloading_waits_for_a_mask_only_the_first_time(cuda):
    tensor, dense = pair((8, 8), device="cuda")
    tensor.to("cpu", non_blocking=True)
    cuda.calls.clear()
    with pattern_work() as work:
        back = tensor.to("cpu", non_blocking=True).cuda(non_blocking=True)
    assert not work["made"] and not cuda.named("Stream.synchronize")
    assert_equal(back, dense)


def test_a_host_parameter_reads_a_copy_from_a_gpu_only_once_it_has_arrived(cuda):
    weight, dense = pair((8, 8), device="cpu")
    weight, source = nn.Parameter(weight), 2 * dense.cuda()
    cuda.calls.clear()
    weight.detach().copy_(source, non_blocking=True)
    assert cuda.named("Stream.synchronize")
    assert_equal(weight.detach(), 2 * dense)


def offloaded_backward_matches(pin_memory):
    model, make_inputs = architectures.build("tied", device="cuda")
    model, reference = twins(model)
    x = make_inputs()
    for one in (model, reference.model):
        with torch.autograd.graph.save_on_cpu(pin_memory=pin_memory):
            one(x).square().sum().backward()
    assert_matches(model, reference)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_save_on_cpu(cuda, pin_memory):
    offloaded_backward_matches(pin_memory)
    assert not cuda.races


@needs_a_gpu
@pytest.mark.parametrize("pin_memory", [False, True])
def test_save_on_cpu_on_a_gpu(pin_memory):
    offloaded_backward_matches(pin_memory)


@needs_a_gpu
def test_a_pinned_tensor_is_prefetched_on_another_stream():
    tensor, dense = pair((64, 64), device="cpu")
    pinned = tensor.pin_memory()
    assert type(pinned) is st.SparseTensor and pinned.is_pinned() and not tensor.is_pinned()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        moved = pinned.cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    moved.record_stream(torch.cuda.current_stream())
    assert_equal(moved, dense.cuda())


@needs_a_gpu
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_gradients_accumulate_on_a_stream_that_lags_behind():
    model = nn.Linear(256, 256, bias=False).to(DEVICE, torch.float64)
    model, reference = twins(model, random_mask(model))
    accumulator = torch.autograd.graph.get_gradient_edge(model.weight).node  # It stays on this stream.
    accumulator.register_prehook(lambda grads: torch.cuda._sleep(10**8))
    batches, stream = torch.randn(4, 8, 256, dtype=torch.float64, device=DEVICE), torch.cuda.Stream()
    for x in batches:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            loss = model(x).square().sum()
        torch.cuda.current_stream().wait_stream(stream)
        loss.backward()
        with torch.cuda.stream(stream):  # These would take the memory of a gradient that is not yet added.
            _ = [torch.full_like(model.weight._packed.values, torch.nan) for _ in range(8)]
        reference.model(x).square().sum().backward()
    assert_matches(model, reference)
