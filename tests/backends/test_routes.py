"""The CPU backend's choice of route, on CPUs that are described to it, and its dense products."""

import copy

import pytest
import torch
import torch.nn.functional as F

import sparsetensor as st
from sparsetensor.backends import Matrix, Positions, cpu
from sparsetensor.backends.cpu import costs, features, few_token_kernels, tiles, vendor
from sparsetensor.backends.cpu.features import VectorPath
from sparsetensor.backends.interface import ProductKind
from tests.reference import assert_close

_NOTHING = dict.fromkeys(
    ["HAS_AVX512", "HAS_BFLOAT16_DOT", "MULTIPLIES_BFLOAT16", "MULTIPLIES_FLOAT16", "HAS_AMX", "IS_AMD"],
    False,
) | {"HAS_AMX_FLOAT16": False}
_BFLOAT16 = ["HAS_AVX512", "HAS_BFLOAT16_DOT", "MULTIPLIES_BFLOAT16"]
CPUS = {
    "Zen 3": ["IS_AMD"],
    "Zen 4": [*_BFLOAT16, "IS_AMD"],
    "Cascade Lake": ["HAS_AVX512"],
    "Sapphire Rapids": [*_BFLOAT16, "HAS_AMX", "MULTIPLIES_FLOAT16"],
}


@pytest.fixture
def pretend(monkeypatch):
    def pretend(name):
        for feature, present in (_NOTHING | dict.fromkeys(CPUS[name], True)).items():
            monkeypatch.setattr(features, feature, present)
        path = VectorPath[{"Zen 3": "AVX2", "Cascade Lake": "AVX512"}.get(name, "VBMI2")]
        monkeypatch.setattr(costs, "PATH", path)
        monkeypatch.setattr(few_token_kernels, "PATH", path)
        monkeypatch.setattr(few_token_kernels, "HAS_BFLOAT16_DOT", features.HAS_BFLOAT16_DOT)
        monkeypatch.setattr(tiles, "REGISTER_BYTES", 64 if features.HAS_AVX512 else 32)
        tiles.tile_shape.cache_clear()

    yield pretend
    tiles.tile_shape.cache_clear()


def sparse_pays(sparsity, dtype, tokens, kind=ProductKind.PLAIN):
    """Ask the rule about a matrix that has no contents, since it reads only sizes."""
    numel, nothing = 4096 * 1536, torch.empty(0, dtype=dtype)
    positions = Positions(nothing, numel, round(numel * (1 - sparsity)), is_bitmask=sparsity < 0.97)
    return cpu.sparse_pays(Matrix(positions, nothing, 0, 4096, 1536), dtype, tokens, kind, transposed=False)


@pytest.mark.parametrize(
    ("name", "dtype", "still_dense", "sparse"),
    [
        ("Zen 3", torch.float32, 0.4, 0.7),
        ("Zen 3", torch.bfloat16, 0.4, 0.7),
        ("Zen 4", torch.bfloat16, 0.5, 0.8),
        ("Cascade Lake", torch.float32, 0.5, 0.7),
        ("Sapphire Rapids", torch.float32, 0.5, 0.7),
        ("Sapphire Rapids", torch.bfloat16, 0.9, 0.99),
    ],
)
def test_the_route_follows_the_dtype_and_the_cpu(pretend, name, dtype, still_dense, sparse):
    pretend(name)
    assert not sparse_pays(still_dense, dtype, 512) and sparse_pays(sparse, dtype, 512)
    assert sparse_pays(0.3, dtype, 1)


@pytest.mark.parametrize("name", CPUS)
def test_a_weights_gradient_is_not_priced_as_a_product_of_few_tokens(pretend, name):
    pretend(name)
    assert sparse_pays(0.1, torch.float32, 4, ProductKind.PLAIN)
    assert not sparse_pays(0.1, torch.float32, 4, ProductKind.GENERAL)
    assert sparse_pays(0.9, torch.float32, 4, ProductKind.GENERAL)


def test_16_bits_are_widened_only_where_the_cpu_cannot_multiply_them(pretend):
    widened = {}
    for name in CPUS:
        pretend(name)
        widened[name] = [cpu.dense_dtype(dtype) is torch.float32 for dtype in (torch.bfloat16, torch.float16)]
    assert list(widened.values()) == [[True, True], [False, True], [True, True], [False, False]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_temporaries_give_the_dense_result_and_never_reach_the_user(dtype):
    dense = torch.nn.Linear(768, 1024, dtype=dtype)
    keep = torch.rand(1024, 768) < 0.5
    dense.weight.data *= keep
    packed = st.sparsify(copy.deepcopy(dense), {"weight": keep})
    x, grad = torch.randn(400, 768, dtype=dtype, requires_grad=True), torch.randn(400, 1024, dtype=dtype)
    with st.route("dense"):
        out = packed(x)
        grad_x, grad_weight = torch.autograd.grad(out, (x, packed.weight), grad)
    expected = dense(x)
    expected_x, expected_weight = torch.autograd.grad(expected, (x, dense.weight), grad)
    for ours, theirs in [
        (out, expected),
        (grad_x, expected_x),
        (grad_weight.to_dense(), expected_weight * keep),
    ]:
        assert_close(ours, theirs)
        assert ours.untyped_storage().resizable()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_onednn_multiplies_any_layout(monkeypatch, transposed, biased):
    calls, onednn_linear = [], vendor.onednn_linear
    monkeypatch.setattr(vendor, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(vendor, "onednn_linear", lambda *args: calls.append(1) or onednn_linear(*args))
    weight = torch.randn(300, 200).t() if transposed else torch.randn(200, 300)
    bias = torch.randn(400)[::2] if biased else None
    inputs = (
        torch.randn(90, 300),
        torch.randn(300, 90).t(),
        torch.randn(3, 30, 300),
        torch.randn(300).expand(90, -1),
    )
    for x in inputs:
        assert_close(cpu.dense_linear(x, weight, bias), F.linear(x, weight, bias))
    assert len(calls) == len(inputs)
