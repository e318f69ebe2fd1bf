"""A parametrization swaps a packed parameter's contents. Like a dense one, the parameter loses nothing."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from tests.model.test_state_machine import Halved, Shifted
from tests.reference import DEVICE, assert_matches, twins


@pytest.mark.parametrize("leave_parametrized", [False, True])
def test_a_parametrization_leaves_the_gradient_hooks_and_attributes(leave_parametrized):
    model, reference = twins(nn.Linear(6, 5).to(DEVICE, torch.float64))
    inputs = torch.randn(3, 6).to(model.bias)
    for layer in (model, reference.model):
        weight, accumulated = layer.weight, []
        weight.no_weight_decay = True
        weight.register_hook(lambda grad: grad * 3)
        weight.register_post_accumulate_grad_hook(accumulated.append)
        layer(inputs).sum().backward()
        parametrize.register_parametrization(layer, "weight", Halved())
        layer(inputs).sum().backward()
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized)
        layer(inputs).sum().backward()
        assert layer.weight is weight and weight.no_weight_decay and len(accumulated) == 3
    assert_matches(model, reference)


def test_a_result_that_fills_pruned_positions_is_refused_with_the_way_out():
    model, reference = twins(nn.Linear(6, 5).to(DEVICE, torch.float64))
    for layer in (model, reference.model):
        parametrize.register_parametrization(layer, "weight", Shifted())
    with pytest.raises(ValueError, match=r"parametrization.*densify\(model\)"):
        parametrize.remove_parametrizations(model, "weight")
    assert_matches(model, reference)
