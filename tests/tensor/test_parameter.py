"""A parameter keeps its mask, and its gradient stays packed, whatever is done to it."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn

import sparsetensor as st
from tests import architectures
from tests.reference import (
    DEVICE,
    assert_close,
    assert_equal,
    assert_matches,
    assert_packed_like,
    pair,
    sgd,
    step,
    through_a_file,
    train_both,
    twins,
)


@pytest.fixture
def layer():
    return twins(nn.Linear(6, 5).to(DEVICE, torch.float64))[0]


def assigned(model):
    heir = copy.deepcopy(model)
    heir.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    if hasattr(heir, "head"):
        heir.head.weight = heir.embed.weight
    return heir


def swapped(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return model.float().double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": lambda model: through_a_file(model, weights_only=False),
    "assign": assigned,
}
CONVERSIONS = {
    "no-op": lambda model: model.to(DEVICE),
    "dtype": lambda model: model.float().double(),
    "device": lambda model: model.cpu().to(DEVICE),
    "channels_last": lambda model: model.to(memory_format=torch.channels_last),
    "unfreeze": lambda model: model.requires_grad_(False).requires_grad_(True),
    "share_memory": lambda model: model.share_memory(),
    "swap": swapped,
}


def advanced(name, when):
    model, make_inputs = architectures.build(name)
    model, reference = twins(model)
    if when == "after a step":
        train_both(model, reference, make_inputs, steps=1)
    elif when == "after backward":
        inputs = make_inputs()
        for m in (model, reference.model):
            m(inputs).sum().backward()
    return model, reference, make_inputs


each_moment = pytest.mark.parametrize("when", ["at once", "after backward", "after a step"])


@pytest.mark.equivalence
@each_moment
@pytest.mark.parametrize("name", ["conv", "tied", "lstm"])
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_packed_independent_and_trainable(how, name, when):
    model, reference, make_inputs = advanced(name, when)
    before = [p.to_dense().clone() for p in model.parameters()]
    copied = COPIES[how](model)
    train_both(copied, reference, make_inputs)
    for original, new, values in zip(model.parameters(), copied.parameters(), before, strict=True):
        assert isinstance(new, nn.Parameter)
        assert_equal(original, values)
        if isinstance(original, st.SparseTensor):
            assert_packed_like(new, original)


@pytest.mark.equivalence
@each_moment
@pytest.mark.parametrize("name", ["conv", "tied"])
@pytest.mark.parametrize("how", CONVERSIONS)
def test_a_conversion_keeps_identity_ties_gradients_and_masks(how, name, when):
    model, reference, make_inputs = advanced(name, when)
    identities = [id(p) for p in model.parameters()]
    for m in (model, reference.model):
        CONVERSIONS[how](m)
    assert [id(p) for p in model.parameters()] == identities
    assert [p.stride() for p in model.parameters()] == [p.stride() for p in reference.model.parameters()]
    assert_matches(model, reference)
    if how == "swap":  # It drops the hooks of a dense tensor, the reference's among them.
        for parameter in reference.masks:
            parameter._backward_hooks = parameter._backward_hooks
    train_both(model, reference, make_inputs)


def test_users_hooks_and_attributes_survive_sparsify_to_and_densify():
    layer, seen = nn.Linear(6, 5), []
    layer.weight.no_decay = True
    handle = layer.weight.register_hook(lambda grad: seen.append("early"))
    mask = torch.rand(5, 6) < 0.5
    st.sparsify(layer, {"weight": mask})
    view = layer.weight.t()  # Like DDP, a holder that would stop a swap.
    layer.double()
    layer.weight.register_hook(lambda grad: seen.append(type(grad)) or grad + 1)
    layer.weight.register_post_accumulate_grad_hook(lambda p: seen.append("accumulated"))
    layer(torch.ones(6, dtype=torch.float64)).sum().backward()
    assert seen == ["early", st.SparseTensor, "accumulated"]
    assert_equal(layer.weight.grad, 2 * mask.double())

    del view
    handle.remove()
    st.densify(layer).zero_grad()
    layer(torch.ones(6, dtype=torch.float64)).sum().backward()
    assert seen[3:] == [torch.Tensor, "accumulated"]
    assert (layer.weight.grad == 2).all()
    assert layer.weight.no_decay


def test_a_custom_function_gets_its_gradient_masked_even_of_infinities(layer):
    class Infinite(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return weight.sum()

        @staticmethod
        def backward(ctx, grad):
            return torch.where(layer.weight.mask(), 1.0, torch.inf).double()

    (grad,) = torch.autograd.grad(Infinite.apply(layer.weight), layer.weight)
    Infinite.apply(layer.weight).backward()
    for result in (grad, layer.weight.grad):
        assert_packed_like(result, layer.weight)
        assert_equal(result, layer.weight.mask().double())


def _set_data(p, x):
    p.data = x


def _index(p, x):
    p.data[x != 0] = x.flatten()


WRITES = {
    "data =": _set_data,
    "data = packed": lambda p, x: _set_data(p, st.SparseTensor.from_dense(x, x != 0)),
    "data.copy_": lambda p, x: p.data.copy_(x),
    "data[...] =": _index,
    "view": lambda p, x: p.data.t().copy_(x.t()),
    "out": lambda p, x: torch.mm(x, torch.eye(6).to(x), out=p.data),
}


@pytest.mark.parametrize("how", WRITES)
@pytest.mark.parametrize("of_gradient", [False, True])
def test_a_write_lands_on_kept_entries_with_one_warning_at_the_users_line(layer, how, of_gradient):
    layer.weight.grad = torch.zeros_like(layer.weight)
    mask, x = layer.weight.mask(), torch.randn_like(layer.weight)
    with pytest.warns(st.SparsityWarning) as caught:
        WRITES[how](layer.weight.grad if of_gradient else layer.weight, x)
    assert [warning.filename for warning in caught] == [__file__]
    written = layer.weight.grad if of_gradient else layer.weight
    assert_equal(written, torch.where(mask, x, 0))
    assert_packed_like(written, layer.weight)


@pytest.mark.parametrize("how", [*WRITES, "add_", "foreach"])
def test_a_lossy_write_to_a_frozen_parameter_raises_and_changes_nothing(layer, how):
    writes = WRITES | {"add_": lambda p, x: p.add_(1), "foreach": lambda p, x: torch._foreach_add_([p], [x])}
    before = layer.requires_grad_(False).weight.to_dense()
    with pytest.raises(RuntimeError, match=r"parameter 'weight'.*frozen.*densify"):
        writes[how](layer.weight, torch.randn_like(before))
    assert_equal(layer.weight, before)
    layer.weight += torch.ones_like(before) * layer.weight.mask()
    assert_equal(layer.weight, before + layer.weight.mask())


@pytest.mark.parametrize(
    "init", [nn.init.normal_, nn.init.kaiming_uniform_, nn.init.orthogonal_, nn.init.ones_]
)
def test_init_functions_fill_the_kept_entries(layer, init):
    torch.manual_seed(1)
    expected = init(layer.weight.to_dense().detach())
    torch.manual_seed(1)
    with pytest.warns(st.SparsityWarning):
        init(layer.weight)
    assert_equal(layer.weight, torch.where(layer.weight.mask(), expected, 0))


def test_an_assigned_gradient_is_packed(layer):
    with pytest.warns(st.SparsityWarning):
        layer.weight.grad = torch.ones(5, 6).to(layer.bias)
    assert_packed_like(layer.weight.grad, layer.weight)
    assert_equal(layer.weight.grad, layer.weight.mask().double())


def test_data_can_be_swapped_out_and_back(layer):
    before, backup = layer.weight.to_dense(), layer.weight.data
    layer.weight.data = layer.weight.data * 2
    assert_equal(layer.weight, before * 2)
    layer.weight.data = backup
    assert_equal(layer.weight, before)


def test_data_that_cannot_work_is_refused(layer):
    with pytest.raises(RuntimeError, match=r"'weight'.*densify"):
        layer.weight.data = torch.zeros(7, 6)
    plain = torch.ones(5, 6)
    with pytest.raises(RuntimeError, match="to_dense"):
        plain.data = layer.weight.data
    assert plain.sum() == 30


def test_state_dict_entries_alias_the_weights(layer):
    before = layer.weight.to_dense()
    layer.state_dict()["weight"].mul_(3)
    assert_equal(layer.weight, before * 3)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_dense_checkpoint_rewinds_the_kept_weights(layer, frozen):
    mask, checkpoint = layer.weight.mask(), nn.Linear(6, 5).to(layer.bias).state_dict()
    with pytest.warns(st.SparsityWarning):
        layer.requires_grad_(not frozen).load_state_dict(checkpoint)
    assert_equal(layer.weight, torch.where(mask, checkpoint["weight"], 0))


@pytest.mark.equivalence
def test_a_packed_checkpoint_brings_its_mask():
    (model, make_inputs), (other, _) = architectures.build("linear"), architectures.build("linear")
    (model, _), (other, reference) = twins(model), twins(other)
    step(model, sgd(model.parameters()), make_inputs())
    model.load_state_dict(other.state_dict())
    assert_packed_like(model[0].weight.grad, other[0].weight)
    train_both(model, reference, make_inputs)


def test_a_parameter_refuses_a_nonzero_background():
    tensor = pair((4, 4))[0] + 1
    with pytest.raises(ValueError, match=r"holds 1\.0 at its pruned positions"):
        nn.Parameter(tensor)
    assert tensor.background() == 1


def test_a_parameter_made_of_a_slice_trains_masked():
    tensor, dense = pair((6, 4))
    parameter, mask = nn.Parameter(tensor[1:4]), tensor.mask()[1:4]
    optimizer = torch.optim.SGD([parameter], lr=1)
    parameter.sum().backward()
    optimizer.step()
    assert_close(parameter, dense[1:4] - mask.double())
    assert_equal(copy.deepcopy(parameter).mask(), mask)


def test_a_foreach_write_warns_once(layer):
    parameters = [layer.weight.data, copy.deepcopy(layer).weight.data, copy.deepcopy(layer).weight.data]
    others = [parameters[0] + 1, parameters[1] + 1, torch.ones(5, 6).to(layer.bias)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch._foreach_add_(parameters, others)
    assert [warning.category for warning in caught] == [st.SparsityWarning]


def test_a_gradient_of_lazy_zeros(layer):
    layer.weight.sgn().sum().backward()
    assert_equal(layer.weight.grad, torch.zeros(5, 6).to(layer.bias))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("script", [False, True])
def test_torchscript_runs_exactly_and_refuses_to_save(layer, script):
    x = torch.randn(2, 3, 6).to(layer.bias)
    with torch.no_grad():
        module = torch.jit.script(layer) if script else torch.jit.trace(layer, x[0])
    assert_close(module(x[1]), layer(x[1]))
    if not hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        pytest.xfail("a torch built without CUDA cannot guard against reads of the pointer")
    with pytest.raises(RuntimeError, match="densify"):
        torch.jit.save(module, io.BytesIO())
    with pytest.raises(RuntimeError, match="to_dense"):
        torch.utils.dlpack.to_dlpack(layer.weight.data)


def test_a_loop_over_a_model_shows_one_warning_with_a_name():
    model, _ = twins(architectures.build("linear")[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for parameter in model.parameters():
            nn.init.ones_(parameter)
    assert len(caught) == 1 and "'0.weight'" in str(caught[0].message)
