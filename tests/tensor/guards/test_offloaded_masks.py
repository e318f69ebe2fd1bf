"""A parameter that is rebuilt from a dense copy, as accelerate does after offloading, gets its mask again."""

import gc

import pytest
import torch
from torch import nn

import sparsetensor as st


def rebuilt(dense):
    return st.SparseTensor(dense, requires_grad=True)


def parameter(dense, mask):
    return nn.Parameter(st.SparseTensor.from_dense(dense, mask))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_kept_zeros_stay_kept_while_the_parameter_is_on_the_meta_device(memory_format):
    dense, mask = torch.randn(4, 3, 2, 2).relu().to(memory_format=memory_format), torch.rand(4, 3, 2, 2) < 0.5
    weight = parameter(dense, mask)
    stored, away = weight.detach().to_dense().contiguous(), weight.to("meta")
    assert torch.equal(rebuilt(stored).mask(), mask)
    del away
    gc.collect()
    assert torch.equal(rebuilt(stored).mask(), stored != 0)


def test_equal_zeros_under_different_masks_are_refused():
    away = [parameter(torch.zeros(3, 3), torch.eye(3).roll(shift, 0)).to("meta") for shift in (0, 1)]
    with pytest.raises(st.MaskError, match="same zeros and different masks"):
        rebuilt(torch.zeros(away[0].shape))
