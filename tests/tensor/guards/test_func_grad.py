"""`torch.func` over a model's packed parameters."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

from tests import architectures
from tests.reference import assert_close, pair, twins

TRANSFORMS = {
    "grad": lambda loss, weights, x: grad(loss)(weights, x),
    "vjp": lambda loss, weights, x: vjp(lambda w: loss(w, x), weights)[1](torch.ones_like(loss(weights, x)))[
        0
    ],
    "jacrev": lambda loss, weights, x: jacrev(loss)(weights, x),
    "jacfwd": lambda loss, weights, x: jacfwd(loss)(weights, x),
    "per sample": lambda loss, weights, x: {
        k: g.mean(0) for k, g in vmap(grad(loss), (None, 0))(weights, x).items()
    },
}


@pytest.mark.parametrize("name", ["linear", "tied", "conv"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("detached", [False, True])
def test_gradients_are_masked(name, transform, detached):
    model, make_inputs = architectures.build(name)
    model, reference = twins(model)
    inputs, weights = make_inputs(), {k: p.detach() if detached else p for k, p in model.named_parameters()}
    grads = TRANSFORMS[transform](lambda w, x: functional_call(model, w, x).square().mean(), weights, inputs)
    reference.model(inputs).square().mean().backward()
    for key, parameter in reference.model.named_parameters():
        assert_close(grads[key], parameter.grad, ulps=256)


def test_second_derivatives_are_masked_and_other_tensors_gradients_are_not():
    ours, theirs = pair((3, 4))
    assert_close(grad(lambda w: w.exp().sum())(ours), theirs.exp())
    second = grad(lambda w: grad(lambda v: v.exp().sum())(w).sum())(torch.nn.Parameter(ours))
    assert_close(second, theirs.exp() * ours.mask())


def test_forward_mode_masks_a_parameters_tangent_and_no_other():
    ours, theirs = pair((3, 4))
    weight, tangent = torch.nn.Parameter(ours.clone()), torch.randn_like(theirs)
    assert_close(jvp(torch.exp, (ours,), (tangent,))[1], theirs.exp() * tangent)
    expected = theirs.exp() * tangent * ours.mask()
    assert_close(jvp(torch.exp, (weight,), (tangent,))[1], expected)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(forward_ad.make_dual(weight, tangent).exp()).tangent, expected)
    second = hessian(lambda w: w.sum().square())(weight)
    assert_close(second, 2 * (ours.mask() * ours.mask()[:, :, None, None]).double())


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
def test_forward_mode_inside_another_transform_is_refused(outer):
    weight = torch.nn.Parameter(pair((3, 4))[0])
    with pytest.raises(RuntimeError, match="Make them the outer transform"):
        outer(jacfwd(lambda w: w.sum().square()))(weight)


@pytest.mark.parametrize("transform", [grad, jacfwd])
def test_a_compiled_transform_is_masked_too(transform):
    ours, theirs = pair((3, 4))
    derivative = torch.compile(transform(lambda w: w.exp().sum()), backend="aot_eager")
    assert_close(derivative(torch.nn.Parameter(ours)), theirs.exp() * ours.mask())
