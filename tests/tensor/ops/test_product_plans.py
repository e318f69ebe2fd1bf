"""A product's plan caches its choices, and nothing that could go stale."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import sparsetensor as st
from tests.reference import BACKENDS, DTYPES, assert_close, pair


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def weights(*shape, dtype=torch.float32):
    packed, dense = pair(shape, 0.5, dtype, "cpu")
    return nn.Parameter(packed), dense


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_views_of_one_weight_each_get_their_own_product(dtype):
    ours, theirs = weights(3, 128, 128, dtype=dtype)
    bias = torch.randn(128, dtype=dtype)
    calls = [
        lambda x, w: F.linear(x, w[0], bias),
        lambda x, w: F.linear(x, w[1]),
        lambda x, w: F.linear(x, w[1].t()),
        lambda x, w: F.linear(x, w[1, :100]),
        lambda x, w: x @ w[1],
        lambda x, w: torch.addmm(bias, x.view(-1, 128), w[2]),
    ]
    for shape in [(128,), (1, 1, 128), (3, 128), (1, 1, 128)]:
        x = torch.randn(shape, dtype=dtype)
        for call in calls:
            assert_close(call(x, ours), call(x, theirs), 2 if dtype.itemsize == 2 else 16)


def test_new_values_dtypes_and_masks_are_seen():
    layer, x = nn.Linear(128, 96), torch.randn(1, 128)
    changes = [
        lambda: st.sparsify(layer, {"weight": torch.rand(96, 128) < 0.6}),
        lambda: layer.weight.mul_(-2),
        lambda: layer.bfloat16(),
        lambda: layer.float(),
        lambda: st.sparsify(layer, {"weight": layer.weight.mask() & (torch.rand(96, 128) < 0.6)}),
    ]
    for change in changes:
        change()
        x = x.to(layer.weight.dtype)
        assert_close(layer(x), F.linear(x, layer.weight.to_dense(), layer.bias), 4)


def test_an_input_that_differs_only_in_its_memory_gives_the_same_result():
    (ours, theirs), x = weights(96, 128), torch.randn(2, 128)
    F.linear(x, ours)
    for other in (torch.randn(128, 2).t(), x[:1].expand(2, -1), torch._neg_view(x)):
        assert_close(F.linear(other, ours), F.linear(other, theirs))
    for bias in (torch.randn(192)[::2], torch.randn(1), torch.randn(2, 96)):
        assert_close(F.linear(x, ours, bias), F.linear(x, theirs, bias))
    for wrong in (torch.randn(95), torch.randn(96).double()):
        with pytest.raises(RuntimeError):
            F.linear(x, ours, wrong)


def test_blocks_and_modes_still_apply(dense_copies):
    (ours, theirs), x = weights(96, 128), torch.randn(1, 128)
    dense_copies.clear()
    F.linear(x, ours)
    assert not dense_copies
    with st.route("dense"):
        F.linear(x, ours)
    assert dense_copies == ["dense route"]
    with torch.autocast("cpu"):
        assert_close(F.linear(x, ours), F.linear(x, theirs), 2)
    with FlopCounterMode(display=False) as counter:
        F.linear(x, ours)
    assert counter.get_total_flops() == 2 * 96 * 128
    with torch.enable_grad():
        assert F.linear(x, ours).requires_grad


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("shape", [(40,), (3, 40), (20, 40), (2, 11, 40), (0, 40)])
@pytest.mark.parametrize("autocast", [False, True])
@torch.enable_grad()
def test_training_equals_dense_in_both_orientations(backend, device, shape, autocast):
    with st.backend(backend):
        ours, theirs = (nn.Parameter(weight) for weight in pair((24, 40), 0.5, torch.float32, device))
        x, bias = (torch.randn(size, device=device, requires_grad=True) for size in (shape, 24))
        results = []
        for weight in (ours, theirs):
            with torch.autocast(device.type, torch.float16, enabled=autocast):
                out = F.linear(x, weight, bias) @ weight
            # Backward keeps forward's dtype, whatever autocast says by then.
            with torch.autocast(device.type, torch.float16, enabled=weight is ours):
                results.append([out, *torch.autograd.grad(out.sum(), (x, bias, weight), retain_graph=True)])
            results[-1] += torch.autograd.grad(out.float().square().mean(), (x, bias, weight))
        for actual, expected in zip(*results):
            if isinstance(actual, st.SparseTensor):
                expected = expected * ours.mask()
            assert actual.dtype == expected.dtype
            assert_close(actual.to(out.dtype), expected.to(out.dtype))
