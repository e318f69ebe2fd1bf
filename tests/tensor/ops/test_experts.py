"""`F.grouped_mm` over a packed stack of experts, as transformers calls it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.reference import assert_close, assert_packed_like, pair

ENDS = torch.tensor([1, 1, 40, 43], dtype=torch.int32)


def operands(dtype=torch.float32, density=0.5):
    stacks = pair((4, 64, 128), density, dtype, "cpu")
    return torch.randn(43, 128, dtype=dtype), *map(nn.Parameter, stacks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("density", [0.02, 0.5])
def test_outputs_and_gradients_match(dtype, density):
    x, ours, theirs = operands(dtype, density)
    inputs, grad = [x.clone().requires_grad_() for _ in range(2)], torch.randn(43, 64, dtype=dtype)
    outputs = [F.grouped_mm(one, stack.mT, offs=ENDS) for one, stack in zip(inputs, (ours, theirs))]
    for output in outputs:
        output.backward(grad)
    ulps = 2 if dtype.itemsize == 2 else 16
    assert_close(*outputs, ulps)
    assert_close(inputs[0].grad, inputs[1].grad, ulps)
    assert_close(ours.grad, theirs.grad * ours.mask(), ulps)
    assert_packed_like(ours.grad, ours)


@torch.no_grad()
def test_generation_makes_no_dense_expert(dense_copies):
    x, ours, theirs = operands()
    ends = torch.tensor([0, 1, 1, 2], dtype=torch.int32)
    dense_copies.clear()
    assert_close(F.grouped_mm(x[:2], ours.mT, offs=ends), F.grouped_mm(x[:2], theirs.mT, offs=ends))
    assert not dense_copies


@torch.no_grad()
def test_other_forms_and_wrong_arguments_are_left_to_torch():
    x, ours, theirs = operands()
    batch = torch.randn(4, 8, 128)
    assert_close(F.grouped_mm(batch, ours.mT), F.grouped_mm(batch, theirs.mT))
    for arguments in [(x, ENDS[:3]), (x, ENDS.long()), (x[:, :64], ENDS), (x.bfloat16(), ENDS)]:
        with pytest.raises(RuntimeError):
            F.grouped_mm(arguments[0], ours.mT, offs=arguments[1])
