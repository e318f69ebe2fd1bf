"""What is held, and what is allocated on the way, at the sparsities of language models."""

import gc
import tracemalloc

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import sparsetensor as st
from sparsetensor.backends.positions import PIECE


def packed_layer(sparsity, dtype=torch.bfloat16, inputs=1536, outputs=1024):
    layer = nn.Linear(inputs, outputs, bias=False, dtype=dtype)
    return st.sparsify(layer, {"weight": torch.rand(outputs, inputs) >= sparsity})


def largest_allocation(call):
    """In bytes, of torch's tensors. For NumPy's arrays, the most that were alive at once."""
    tracemalloc.start()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
        arrays = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = trace.profiler.kineto_results.events()
    return max(arrays, *(event.nbytes() for event in events if event.name() == "[memory]"))


def bytes_of_all_tensors():
    gc.collect()
    tensors = (one for one in gc.get_objects() if type(one) in (torch.Tensor, nn.Parameter))
    storages = (one.untyped_storage() for one in tensors if one.is_cpu and torch._C._has_storage(one))
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(("sparsity", "share"), [(0.5, 0.58), (0.7, 0.38)])
def test_a_frozen_layer_with_all_its_caches(sparsity, share):
    def used_layer():
        layer = packed_layer(sparsity).requires_grad_(False)
        with torch.no_grad():
            for tokens in (1, 8, 100):
                layer(torch.randn(tokens, 1536, dtype=torch.bfloat16))
        return layer

    used_layer()  # Makes the threads' work memory, which all layers share.
    before, layer = bytes_of_all_tensors(), used_layer()
    held, summary = bytes_of_all_tensors() - before, st.summary(layer)
    assert held <= share * summary.dense_bytes
    assert summary.packed_bytes == pytest.approx(held, rel=0.002)


def test_adamw_state_at_90_percent():
    layer = packed_layer(0.9, torch.float32)
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(torch.randn(100, 1536, requires_grad=True)).sum().backward()
    optimizer.step()
    summary = st.summary(layer, optimizer)
    assert 1.7 < summary.packed_bytes / summary.numel <= 1.8


def test_packing_saving_and_loading_list_no_positions(tmp_path):
    """Even as int32, the positions would take twice the memory of the values."""
    layer = nn.Linear(4096, 10 * PIECE // 4096, bias=False, dtype=torch.bfloat16)
    keep = torch.randint(2, layer.weight.shape, dtype=torch.bool)
    packed_layer(0.5)  # Compiles the kernel.
    calls = [
        lambda: st.sparsify(layer, {"weight": keep}),
        lambda: st.save(layer, tmp_path / "layer.safetensors"),
        lambda: st.load(layer, tmp_path / "layer.safetensors"),
        lambda: torch.save(layer.weight, tmp_path / "weight.pt"),
        lambda: torch.load(tmp_path / "weight.pt"),
    ]
    assert max(map(largest_allocation, calls)) < 3 * layer.weight.nnz


@pytest.mark.parametrize("route", ["sparse", "dense"])
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, True)])
def test_no_call_converts_all_of_a_weights_values(route, dtype, autocast):
    layer = packed_layer(0.5, dtype)
    with st.route(route), profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        for tokens in (1, 100):
            layer.weight.grad = None
            with torch.autocast("cpu", enabled=autocast):
                output = layer(torch.randn(tokens, 1536, dtype=dtype, requires_grad=True))
            output.sum().backward()
    converted = [event.input_shapes[0] for event in trace.events() if event.name == "aten::_to_copy"]
    assert layer.weight.grad.values().any() and [layer.weight.nnz + 1] not in converted
