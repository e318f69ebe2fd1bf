"""Each private PyTorch name still does what the library needs of it."""

import sys

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _default_to_fused_or_foreach

import sparsetensor as st
from sparsetensor.compat import torch_private
from tests.reference import pair

aten = torch.ops.aten


def test_steps_loads_and_backward_are_recognised_only_while_they_run():
    seen = []

    def look(*_):
        seen.append(
            (
                torch_private.in_optimizer_step(),
                torch_private.in_load_state_dict(),
                torch_private.in_backward(),
            )
        )

    layer = nn.Linear(2, 2)
    layer.register_load_state_dict_pre_hook(look)
    layer.weight.register_hook(look)
    with pytest.raises(ZeroDivisionError):
        torch.optim.SGD(layer.parameters()).step(lambda: look() or 1 / 0)
    layer.load_state_dict(layer.state_dict())
    layer.weight.sum().backward()
    look()
    assert seen == [(True, False, False), (False, True, False), (False, False, True), (False, False, False)]


def test_schemas():
    assert torch_private.op_name(aten.add_.Tensor) == "aten::add_"
    assert torch_private.written_arguments(aten.add.out) == [(3, "out")]
    assert torch_private.composite_kernel(aten.mm.default) is None
    assert torch_private.composite_kernel(aten.flatten.using_ints)(torch.ones(2, 2)).shape == (4,)


def test_optimizers_choose_foreach_as_for_dense_parameters(monkeypatch):
    module = sys.modules[_default_to_fused_or_foreach.__module__]
    monkeypatch.setattr(module, "_get_foreach_kernels_supported_devices", lambda: ["cpu", "cuda"])
    assert _default_to_fused_or_foreach([nn.Parameter(pair((3, 3))[0])], False) == (False, True)
    assert st.SparseTensor in torch.utils._foreach_utils._foreach_supported_types


def test_a_mode_is_noticed():
    from torch.utils.flop_counter import FlopCounterMode

    assert not torch_private.is_traced(torch.ones(1)) and not torch_private.is_watched()
    with FlopCounterMode(display=False):
        assert torch_private.is_traced(torch.ones(1)) and torch_private.is_watched()
    assert torch.vmap(lambda x: x * torch_private.is_watched())(torch.ones(1)).item() == 1


def test_autocast_can_be_switched_off():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with torch_private.without_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_other_subclasses_can_still_assign_data():
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        tensor = torch.ones(2)
        tensor.data = torch.ones(3)
    assert tensor.shape == (3,)
