"""A repeated product of a few tokens skips its checks, so every change between two calls must be noticed."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import sparsetensor as st
from sparsetensor.tensor.ops import products, shortcuts
from tests.reference import assert_close

SIZE = 64


@pytest.fixture
def warm():
    """Return a packed weight that has just been multiplied, its dense copy, the input and the bias."""
    dense = torch.randn(SIZE, SIZE) * (torch.rand(SIZE, SIZE) < 0.3)
    weight = torch.nn.Parameter(st.SparseTensor.from_dense(dense, dense != 0))
    x, bias = torch.randn(2, SIZE), torch.randn(SIZE)
    with torch.no_grad():
        F.linear(x, weight, bias)
        yield weight, dense, x, bias


def test_a_repeat_makes_no_plan_and_reads_the_new_contents(warm, monkeypatch):
    weight, dense, _, _ = warm
    monkeypatch.setattr(shortcuts, "plan_for", None)
    x, bias = torch.randn(2, SIZE), torch.randn(SIZE)
    assert_close(F.linear(x, weight.mul_(2), bias), F.linear(x, 2 * dense, bias))


CHANGES = {
    "more tokens": lambda x, weight, bias: F.linear(x.repeat(2, 1), weight, bias),
    "a strided input": lambda x, weight, bias: F.linear(x.t().contiguous().t(), weight, bias),
    "a lazily negated input": lambda x, weight, bias: F.linear(x._neg_view(), weight, bias),
    "a sparse input": lambda x, weight, bias: F.linear(x.to_sparse(), weight.t().t(), bias),
    "no bias": lambda x, weight, bias: F.linear(x, weight),
    "an expanded bias": lambda x, weight, bias: F.linear(x, weight, bias[:1].expand(SIZE)),
    "the transposed weight": lambda x, weight, bias: F.linear(x, weight.t(), bias),
    "the transposed product": lambda x, weight, bias: torch.addmm(bias, x, weight),
    "some rows": lambda x, weight, bias: F.linear(x, weight[8:], bias[8:]),
    "a background": lambda x, weight, bias: F.linear(x, weight + 1, bias),
    "another dtype": lambda x, weight, bias: F.linear(x.double(), weight.double(), bias.double()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_other_operands_give_the_dense_result_twice(warm, change):
    weight, dense, x, bias = warm
    for _ in range(2):
        assert_close(change(x, weight, bias), change(x, dense, bias))
    assert_close(F.linear(x, weight, bias), F.linear(x, dense, bias))


def test_operands_that_do_not_fit_still_raise(warm):
    weight, _, x, bias = warm
    for wrong_x, wrong_bias in [(x[:, 1:], bias), (x, bias[1:]), (x.double(), bias), (x, bias.double())]:
        with pytest.raises(RuntimeError):
            F.linear(wrong_x, weight, wrong_bias)


def test_autocast_and_its_dtype_are_followed(warm):
    weight, dense, x, bias = warm
    x, bias = x.bfloat16(), bias.bfloat16()
    for dtype in (torch.bfloat16, torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert_close(F.linear(x, weight, bias), F.linear(x, dense, bias))
    with pytest.raises(RuntimeError):
        F.linear(x, weight, bias)


def test_autocast_is_noticed_after_a_plain_call(warm):
    weight, _, x, bias = warm
    with torch.autocast("cpu", torch.bfloat16):
        assert F.linear(x, weight, bias).dtype is torch.bfloat16


def test_gradients_modes_and_forced_routes_are_followed(warm, monkeypatch):
    weight, _, x, bias = warm
    with torch.enable_grad():
        assert F.linear(x, weight, bias).requires_grad
    with FlopCounterMode(display=False) as counter:
        F.linear(x, weight, bias)
    assert counter.get_total_flops() == 2 * x.numel() * SIZE
    calls, dense_product = [], products.dense_product
    monkeypatch.setattr(products, "dense_product", lambda *a, **k: calls.append(1) or dense_product(*a, **k))
    for block in (contextlib.nullcontext(), st.route("dense")):
        with block:
            F.linear(x, weight, bias)
    assert len(calls) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_input_is_not_given_to_the_comparison(warm):
    weight, _, x, bias = warm
    with pytest.raises((RuntimeError, TypeError)):
        F.linear(torch.nested.nested_tensor([x, x[:1]]), weight, bias[1:])


def test_a_weight_with_symbolic_sizes_compiles(warm):
    weight, dense, x, bias = warm
    compiled = torch.compile(lambda *operands: F.linear(*operands), dynamic=True, backend="aot_eager")
    for _ in range(2):
        assert_close(compiled(x, weight, bias), F.linear(x, dense, bias))
