"""Dense 16-bit products through float32."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sparsetensor.backends.cpu import features
from sparsetensor.pruning import wide_products as module


@pytest.mark.parametrize("tokens", [1, 5])
def test_results_are_the_float32_ones_rounded_once(tokens, monkeypatch):
    monkeypatch.setattr(features, "MULTIPLIES_BFLOAT16", False)
    monkeypatch.setattr(module, "_ENTRIES_AT_ONCE", 64)
    layer = nn.Linear(16, 11).bfloat16().requires_grad_(False)
    tensors = torch.randn(2, 1, tokens, 16).bfloat16(), layer.weight, layer.bias
    for product in (
        F.linear,
        lambda x, weight, bias: x @ weight.T,
        lambda x, weight, bias: torch.addmm(bias, x[0, 0], weight.T),
        lambda x, weight, bias: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    ):
        expected = product(*(tensor.float() for tensor in tensors)).bfloat16()
        with module.wide_products(layer):
            torch.testing.assert_close(product(*tensors), expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize("mask_shape", [(5, 1, 1, 5), (1, 1, 1, 5), (1, 5)])
def test_attention_for_a_few_examples_at_a_time_equals_that_for_all(mask_shape, monkeypatch):
    monkeypatch.setattr(module, "_ENTRIES_AT_ONCE", 2 * 2 * 5 * 8)
    tensors = [
        torch.randn(shape).bfloat16() for shape in ((5, 4, 1, 8), (5, 2, 5, 8), (1, 2, 5, 8), mask_shape)
    ]

    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key=key, value=value, attn_mask=mask, enable_gqa=True)

    expected = attend(*(tensor.float() for tensor in tensors)).bfloat16()
    with module.wide_products(nn.Linear(1, 1).bfloat16()):
        torch.testing.assert_close(attend(*tensors), expected, rtol=2**-7, atol=0)
