"""Each private PyTorch name still does what the library needs of it."""

import ctypes
import re
import sys
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.utils import prune
from torch.optim.optimizer import _default_to_fused_or_foreach
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

import sparsetensor as st
from sparsetensor.compat import dispatcher_private, torch_private
from tests.processes import ROOT
from tests.reference import pair

aten = torch.ops.aten


def test_backward_is_recognised_only_while_it_runs():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda grad: seen.append(torch_private.in_backward()))
    weight.sum().backward()
    assert seen == [True] and not torch_private.in_backward()


def test_a_threads_slot_is_set_and_cleared():
    slot = torch_private.ThreadStateSlot("sparsetensor.test", default=0)
    slot.set(1)
    assert slot.get() == 1
    slot.clear()
    assert slot.get() == 0


def test_tensors_are_alike_if_only_their_contents_differ():
    tensor = torch.ones(2, 2)
    accepts = torch_private.like_these(tensor)
    assert accepts(torch.zeros(2, 2))
    for other in (tensor.t(), tensor[:1], tensor.double(), tensor.to("meta"), tensor._neg_view(), [1.0]):
        assert not accepts(other)
    with torch.autocast("cpu"):
        assert not accepts(tensor)


def test_the_cpu_library_has_torchs_parallel_loop():
    assert hasattr(ctypes.CDLL(torch_private.CPU_LIBRARY), "torch_parallel_for")


def test_a_wrapper_has_a_geometry_and_no_memory():
    tensor = pair((4, 6))[0]
    with torch_private.no_torch_function(), torch_private.no_torch_dispatch():
        view = tensor[1:].t()
    assert type(view) is torch.Tensor and (view.stride(), view.storage_offset()) == ((1, 6), 6)
    assert not torch_private.is_view(torch_private.make_subclass(st.SparseTensor, view))


def test_module_conversion_asks_before_it_looks_for_the_compilers_protocol():
    layer = st.sparsify(nn.Linear(4, 4), {"weight": torch.eye(4)})
    holder = layer.weight.t()  # With this alive, `swap_tensors` would raise.
    layer.weight.grad = torch.zeros_like(layer.weight)
    layer.double().cpu()
    assert (layer.weight.dtype, holder.dtype) == (torch.float64, torch.float32)
    assert is_traceable_wrapper_subclass(layer.weight) and is_traceable_wrapper_subclass(layer.weight.grad)


def test_our_hook_runs_first_and_can_be_removed():
    for kind, register in zip(
        torch_private.HookKind, ("register_hook", "register_post_accumulate_grad_hook")
    ):
        weight, seen = torch.ones(1, requires_grad=True), []
        getattr(weight, register)(lambda _, seen=seen: seen.append("theirs"))
        for hook in (lambda _, seen=seen: seen.append("ours"), None):
            torch_private.set_first_hook(weight, kind, hook)
            weight.sum().backward()
        assert seen == ["ours", "theirs", "theirs"]


def test_holders_and_views_are_found():
    weight = torch.ones(2, 2, requires_grad=True)
    assert not torch_private.is_held(weight)
    view = weight.t()[0]
    assert torch_private.is_held(weight) and torch_private.viewed_tensor(view) is weight


def test_special_tensors_are_told_apart():
    plain, seen = torch.ones(2, 3, 4, 5, requires_grad=True), []
    with FakeTensorMode():
        assert torch_private.is_fake(torch.ones(1)) and not torch_private.is_fake(plain)
    assert torch_private.is_channels_last(plain.to(memory_format=torch.channels_last))
    assert not torch_private.is_channels_last(plain)
    doubled = plain * 2
    doubled.register_hook(lambda grad: seen.append(torch_private.is_batched(grad)))
    torch.autograd.grad(doubled, plain, torch.ones(2, *plain.shape), is_grads_batched=True)
    torch.func.grad(lambda x: seen.append(torch_private.outside_func_grad()) or x)(torch.ones(()))
    assert seen == [True, False] and torch_private.outside_func_grad()


def test_what_a_module_keeps_privately():
    layer = prune.identity(nn.Linear(2, 2), "weight")
    assert torch_private.pruned_names(layer) == ["weight"]
    assert torch_private.uncompiled(torch.compile(layer)) is layer and torch_private.is_compiler_loaded()
    layer.register_load_state_dict_pre_hook(pytest.fail)
    layer.register_load_state_dict_post_hook(pytest.fail)
    assert torch_private.has_load_post_hook(layer, pytest.fail)
    torch_private.remove_load_hooks(layer, pytest.fail)
    layer.load_state_dict(layer.state_dict())


def test_private_names_are_used_only_in_compat():
    # torch documents its foreach functions in spite of their underscore, and ATen ops are named as they are.
    private = re.compile(
        r"\btorch(\.\w+)*(?<!\.aten)\._(?!_|foreach_)\w+|^from torch\S* import .*\b_\w+", re.M
    )
    outside = [path for path in ROOT.glob("sparsetensor/**/*.py") if "compat" not in path.parts]
    assert outside and not [(p.name, m[0]) for p in outside for m in private.finditer(p.read_text())]


def test_innermost_step_hooks():
    optimizer = torch.optim.SGD([torch.ones(1)])
    optimizer.register_step_post_hook(print)
    for _ in range(2):
        optimizer.register_step_pre_hook(print)
        torch_private.set_innermost_step_hooks(optimizer, min, max)
    hooks = *optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()
    assert hooks == (print, print, min, max, print)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_normalised_weights_and_bases():
    layer = nn.utils.spectral_norm(nn.utils.weight_norm(nn.Linear(2, 2), "bias"))
    assert torch_private.normalised_names(layer) == ["bias", "weight"]
    assert torch.equal(torch_private.weight_norm(layer.bias_v, layer.bias_g, 0), layer.bias)
    flat = torch.ones(4)
    assert torch_private.base_of(flat[:2]) is flat and torch_private.base_of(flat) is None


def test_schemas():
    assert dispatcher_private.op_name(aten.add_.Tensor) == "aten::add_"
    assert dispatcher_private.written_arguments(aten.add.out) == {3: "out"}
    assert dispatcher_private.composite_kernel(aten.mm.default) is None
    assert dispatcher_private.composite_kernel(aten.flatten.using_ints)(torch.ones(2, 2)).shape == (4,)


def test_optimizers_choose_foreach_as_for_dense_parameters(monkeypatch):
    module = sys.modules[_default_to_fused_or_foreach.__module__]
    monkeypatch.setattr(module, "_get_foreach_kernels_supported_devices", lambda: ["cpu", "cuda"])
    assert _default_to_fused_or_foreach([nn.Parameter(pair((3, 3))[0])], False) == (False, True)
    assert st.SparseTensor in torch.utils._foreach_utils._foreach_supported_types


def test_a_mode_is_noticed():
    from torch.utils.flop_counter import FlopCounterMode

    assert not torch_private.needs_dispatcher(torch.ones(1)) and not torch_private.ops_are_intercepted()
    with FlopCounterMode(display=False):
        assert torch_private.needs_dispatcher(torch.ones(1)) and torch_private.ops_are_intercepted()
    assert torch.vmap(lambda x: x * torch_private.ops_are_intercepted())(torch.ones(1)).item() == 1


def test_a_flattened_wrapper_is_converted_and_other_subclasses_are_left_alone():
    assert type(aten.flatten_dense_tensors([pair((2, 2))[0]])) is torch.Tensor
    with FakeTensorMode():
        flat = aten.flatten_dense_tensors([torch.ones(2, 2, requires_grad=True)])
    assert torch_private.is_fake(flat) and torch_private.is_view(flat) and flat.requires_grad


def test_other_subclasses_can_still_assign_data():
    with FakeTensorMode():
        tensor = torch.ones(2)
        tensor.data = torch.ones(3)
    assert tensor.shape == (3,)


def test_a_collective_under_way_gives_its_plain_result():
    plain = torch.ones(3)
    assert type(result := torch_private.wait_for_collective(AsyncCollectiveTensor(plain))) is torch.Tensor
    assert torch.equal(result, plain) and torch_private.wait_for_collective(plain) is plain


def test_a_module_with_other_children_leaves_the_first_as_it_was():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    twin = torch_private.with_children(model, {"1": nn.Tanh()})
    assert twin[0] is model[0] and [type(twin[1]), type(model[1])] == [nn.Tanh, nn.ReLU]


def test_a_thread_state_slot_holds_its_value_until_it_is_cleared():
    slot, value = torch_private.ThreadStateSlot("a test", default=None), torch.ones(1)
    alive = weakref.ref(value)
    slot.set(value)
    del value
    assert alive() is not None and slot.get() is alive()
    slot.clear()
    assert alive() is None and slot.get() is None
