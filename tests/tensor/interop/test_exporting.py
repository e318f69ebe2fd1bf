"""Printing a packed tensor, reading its values, and tracing or exporting a packed model."""

import copy
import io

import pytest
import torch
from torch import nn

import sparsetensor as st
from sparsetensor.tensor.pattern import Pattern
from sparsetensor.tensor.storage import PackedStorage
from sparsetensor.tensor.subclass import wrap
from tests.reference import assert_close, assert_equal, assert_packed_like, pair, twins

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:You are using the legacy")


def test_a_huge_almost_empty_parameter_is_read_without_a_dense_copy():
    """A dense copy would take 4 PiB, which no machine can give."""
    side = 2**25
    pattern = Pattern.from_indices(torch.tensor([1, 2 * side, 77 * side + 5, side**2 - 1]), side**2)
    storage = PackedStorage(pattern, torch.tensor([1.0, 2, 3, 4, 0]))
    weight = nn.Parameter(wrap(storage, (side, side), (side, 1)))
    assert weight.values().tolist() == [1, 2, 3, 4]
    assert weight.indices().tolist() == [1, 2 * side, 77 * side + 5, side**2 - 1]
    weight.values().square().sum().backward()
    assert weight.grad.values().tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize("shape", [(5, 6), (2000,), (40, 41), (7, 200), (3, 9, 8, 7), (6, 6, 6, 6)], ids=str)
@pytest.mark.parametrize("density", [0, 0.02, 0.5, 1])
def test_it_prints_as_the_dense_tensor_does(shape, density):
    def contents(tensor):
        text = "".join(repr(tensor).split())
        return text[text.index("[") : text.rindex("]")]

    for view in (lambda t: t, lambda t: t.transpose(0, -1), lambda t: t[1:], lambda t: t + 1):
        ours, theirs = map(view, pair(shape, density))
        assert contents(ours) == contents(theirs)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("density", [0.4, 1])
def test_values_have_first_and_second_derivatives_in_any_memory_order(order, density):
    packed, dense = pair((3, 4, 5), density)
    weight, twin, mask = nn.Parameter(packed), nn.Parameter(dense), packed.mask().permute(order)
    assert_equal(weight.permute(order).indices().long(), mask.flatten().nonzero().flatten())
    for parameter, read in [(weight, st.SparseTensor.values), (twin, lambda view: view[mask])]:
        values = read(parameter.permute(order))
        loss = values.cumsum(0).square().sum()
        (grad,) = torch.autograd.grad(loss, parameter, create_graph=True)
        (loss + grad.square().sum()).backward()
    assert_equal(weight.permute(order).values(), values)
    assert_close(weight.grad, twin.grad)
    assert_packed_like(weight.grad, weight)


LAYERS = {
    "3x3": (lambda: nn.Conv2d(4, 32, 3), (1, 4, 5, 5)),
    "1x1": (lambda: nn.Conv2d(4, 8, 1), (2, 4, 5, 5)),
    "grouped": (lambda: nn.Conv1d(4, 8, 3, groups=2, padding="same"), (2, 4, 5)),
    "3d": (lambda: nn.Conv3d(2, 4, 2), (1, 2, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 8, 3), (2, 4, 5, 5)),
    "cell": (lambda: nn.GRUCell(4, 8), (2, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_trace_matches_on_new_inputs_and_weights(name):
    make, shape = LAYERS[name]
    model, reference = twins(nn.Sequential(make(), nn.Tanh()).double())
    example, x = torch.randn(2, *shape, dtype=torch.float64)
    with torch.no_grad():
        with st.route("sparse"):
            traced = torch.jit.trace(model, example)
        for parameter in [*model.parameters(), *reference.model.parameters()]:
            parameter.mul_(2)
        assert_close(traced(x), reference.model(x))


@pytest.mark.parametrize("name", ["3x3", "linear"])
def test_onnx_export_is_refused_and_densify_works_afterwards(name):
    make, shape = LAYERS.get(name, (lambda: nn.Linear(4, 4), (2, 4)))
    model, reference = twins(make().eval())
    x, before = torch.randn(shape), copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r"parameter 'weight'.*densify\(model\) before torch.onnx.export"):
        torch.onnx.export(model, (x,), io.BytesIO(), dynamo=False)
    assert_equal(model(x), before(x))
    assert type(st.densify(model).weight) is nn.Parameter
    assert_close(model(x), reference.model(x))
