"""A write that adds an adapter is refused, and other writes that drop nonzeros only warn."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as s

import sparsetensor as st
from tests.reference import DEVICE, DTYPES, assert_equal

WAYS = {
    "data =": lambda weight, change: setattr(weight, "data", weight.data + change),
    "data +=": lambda weight, change: weight.data.add_(change),
    "copy_": lambda weight, change: weight.detach().copy_(weight.detach() + change),
    "transposed": lambda weight, change: weight.detach().t().sub_(change.t()),
}
OTHER_WRITES = {
    "noise": lambda weight, dense: weight.add_(torch.randn_like(dense) / 10),
    "faint noise": lambda weight, dense: weight.add_(torch.randn_like(dense) / 1000),
    "rewinding": lambda weight, dense: weight.copy_(dense),
    "a constant": lambda weight, dense: weight.add_(torch.ones_like(dense)),
    "a row": lambda weight, dense: weight.add_(dense[0]),
    "a column": lambda weight, dense: weight.add_(dense[:, :1]),
    "filling": lambda weight, dense: weight.copy_(torch.ones_like(dense)),
    "some rows": lambda weight, dense: weight[:6].normal_(),
    "initialising": lambda weight, dense: torch.nn.init.kaiming_normal_(weight),
}
weights = {
    "shape": s.tuples(s.integers(16, 60), s.integers(16, 60)),
    "density": s.floats(0.1, 0.7),
    "dtype": s.sampled_from(DTYPES),
    "seed": s.integers(0, 999),
}


def parameter(shape, density, dtype, seed=0):
    torch.manual_seed(seed)
    dense = torch.randn(shape).to(DEVICE, dtype)
    return torch.nn.Parameter(st.SparseTensor.from_dense(dense, torch.rand(shape) < density)), dense


def adapter(like, rank):
    return (torch.randn(like.shape[0], rank) @ torch.randn(rank, like.shape[1]) / 4).to(DEVICE, like.dtype)


@given(**weights, rank=s.integers(1, 8), way=s.sampled_from(sorted(WAYS)))
def test_an_adapter_is_refused_and_nothing_is_written(shape, density, dtype, seed, rank, way):
    weight, _ = parameter(shape, density, dtype, seed)
    before = weight.to_dense()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"low rank.*densify.*mask"):
            WAYS[way](weight, adapter(weight, rank))
    assert_equal(weight, before)


@given(**weights, write=s.sampled_from(sorted(OTHER_WRITES)))
def test_any_other_write_only_warns(shape, density, dtype, seed, write):
    weight, dense = parameter(shape, density, dtype, seed)
    with pytest.warns(st.SparsityWarning, match="dropped"):
        OTHER_WRITES[write](weight.detach(), dense)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rank", [256, 288, 512])
def test_a_large_weight_is_judged_on_as_large_a_sample_as_the_rank_needs(rank, dtype):
    weight, _ = parameter((1000, 800), 0.5, dtype)
    with pytest.raises(RuntimeError, match="low rank"):
        weight.data -= adapter(weight, rank) / 16


@pytest.mark.parametrize("write", ["noise", "rewinding", "initialising"])
def test_other_writes_to_a_large_weight_cost_only_the_first_sample(write, monkeypatch):
    weight, dense = parameter((1000, 800), 0.5, torch.float32)
    sides, svdvals = [], torch.linalg.svdvals
    monkeypatch.setattr(torch.linalg, "svdvals", lambda matrix: sides.append(len(matrix)) or svdvals(matrix))
    with pytest.warns(st.SparsityWarning, match="dropped"):
        OTHER_WRITES[write](weight.detach(), dense)
    assert max(sides, default=0) <= 384


def test_a_gradient_or_a_masked_update_may_have_low_rank():
    weight, _ = parameter((20, 20), 0.5, torch.float32)
    change = adapter(weight, 2)
    expected = weight.to_dense() + change * weight.mask()
    weight.data += change * weight.mask()
    assert_equal(weight, expected)
    weight.grad = torch.ones_like(weight) * weight.mask()
    with pytest.warns(st.SparsityWarning, match="dropped"):
        weight.grad += change


def test_a_refused_foreach_write_changes_none_of_its_targets():
    trained, frozen = (st.sparsify(torch.nn.Linear(3, 3), {"weight": torch.eye(3)}).weight for _ in range(2))
    frozen.requires_grad_(False)
    before = [weight.detach().to_dense() for weight in (trained, frozen)]
    with torch.no_grad(), pytest.raises(RuntimeError, match="Nothing was written"):
        torch._foreach_add_([trained, frozen], [trained.clone(), torch.ones(3, 3)])
    assert torch.equal(trained.to_dense(), before[0]) and torch.equal(frozen.to_dense(), before[1])
