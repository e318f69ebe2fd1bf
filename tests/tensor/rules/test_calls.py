"""Every op with a rule gives the dense result, and does so without the dense fallback."""

import pytest
import torch

import sparsetensor as st
from tests.reference import assert_close, pair

# Each call takes a 6 x 8 matrix, and returns one tensor. A new rule gets a line here.
CALLS = {
    "transpose": lambda t: t.t(),
    "slice": lambda t: t[1:4, ::2],
    "pointwise": lambda t: (t * t + 1).sqrt(),
    "pointwise in place": lambda t: t.clone().addcmul_(t, t),
    "foreach": lambda t: torch._foreach_mul([t, t], 2)[1],
    "zeros_like": torch.zeros_like,
    "full_like": lambda t: torch.full_like(t, 3),
    "new_ones": lambda t: t.new_ones(2),
    "cast": lambda t: t.double(),
    "copy_": lambda t: torch.empty_like(t).copy_(t),
    "sum": torch.sum,
    "max": torch.max,
    "any": torch.any,
    "norm": lambda t: t.norm(float("inf")),
    "mm": lambda t: t @ t.new_ones(8, 3),
}
# A rule must be right for each of these kinds of packed tensor.
OPERANDS = {
    "zero background": lambda t: t,
    "other background": lambda t: t - 5,
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=False),
    "column-major": lambda t: t.t().contiguous().t(),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("operand", OPERANDS)
@pytest.mark.parametrize("density", [0, 0.4, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rule_is_exact_and_makes_no_dense_copy(call, operand, density, dtype):
    ours, theirs = map(OPERANDS[operand], pair((6, 8), density, dtype))
    st.fallbacks(reset=True)
    result = CALLS[call](ours)
    assert not st.fallbacks().rows
    assert_close(result, CALLS[call](theirs), ulps=2)


@pytest.mark.parametrize("call", CALLS)
def test_a_part_of_a_tensor_is_exact_too(call):
    """Its storage holds other entries as well, so the rule may fall back."""
    ours, theirs = pair((9, 8))
    assert_close(CALLS[call](ours[2:8]), CALLS[call](theirs[2:8]))
