"""What an update asks of the host: the ops that reach a device, and the calls that pass through Python."""

import copy
import math
import sys
import warnings
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

import sparsetensor as st
from sparsetensor.backends.interface import bits
from tests.reference import DEVICE, assert_equal, assert_packed_like, pair, twins

LAYERS = 6
RESET = Counter(_foreach_zero_=1)


class PlainOps(TorchDispatchMode):
    """Counts the ops on plain tensors by name, which includes those that the rules call.

    Slices are left out: they launch nothing.
    """

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if st.SparseTensor in types:
            return NotImplemented
        if op.namespace == "aten" and op is not torch.ops.aten.slice.Tensor:
            self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **kwargs or {})


def ops_of(call):
    with PlainOps() as ops:
        call()
    return ops.counts


def python_calls_of(call):
    """Return how often each Python function runs, by name."""
    names, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(before)
    return Counter(names)


def backward(model):
    model(torch.ones(2, 8, device=DEVICE)).sum().backward()


def models(layers=LAYERS):
    """Return a packed model, whose biases are dense, and the same model dense. Both have gradients."""
    dense = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))).to(DEVICE)
    both = twins(copy.deepcopy(dense))[0], dense
    for model in both:
        backward(model)
    return both


def stepped(model, make):
    """Return an optimizer that has its state, and leave the model with new gradients."""
    optimizer = make(model.parameters())
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad()
        backward(model)
    return optimizer


OPTIMIZERS = {
    f"{kind.__name__} {form} {options}": partial(kind, **options, **{form: True})
    for kind, options in [(optim.AdamW, {}), (optim.Adam, {}), (optim.SGD, {"momentum": 0.9})]
    for form in ("fused", "foreach")
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_runs_the_dense_models_ops_and_one_reset_for_each_write(name):
    ours, theirs = (ops_of(stepped(model, OPTIMIZERS[name]).step) for model in models())
    writes = 2 if name.startswith("AdamW foreach") else 1  # Its weight decay is a separate op.
    assert ours == theirs + Counter(_foreach_zero_=writes)


def test_unscaling_and_clipping_add_a_reset_each():
    def ops_for(model):
        optimizer, scaler = optim.SGD(model.parameters()), torch.amp.GradScaler(DEVICE.type)
        scaler.scale(torch.ones((), device=DEVICE))
        clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()), 0.1)
        return ops_of(lambda: scaler.unscale_(optimizer)), ops_of(clip)

    (unscaling, clipping), (dense_unscaling, dense_clipping) = map(ops_for, models())
    assert unscaling == dense_unscaling + RESET
    # Clipping is first tried on the CPU, with one element for each parameter.
    on_host = {"zeros", "ones", "to", "nan_to_num", "item"}
    extra = {name: count for name, count in (clipping - dense_clipping).items() if name not in on_host}
    assert extra == RESET + Counter(_foreach_mul_=1) and dense_clipping <= clipping


def test_accumulating_a_gradient_is_one_op():
    weight = models()[0][0].weight
    grad, twice = weight.grad, 2 * weight.grad.to_dense()
    assert ops_of(lambda: grad.add_(grad)) == {"add_": 1}
    assert_equal(weight.grad, twice)


@pytest.mark.parametrize(("name", "most"), [("AdamW fused {}", 10), ("AdamW foreach {}", 13)])
def test_each_further_layer_adds_few_python_calls_to_a_step(name, most):
    def extra_calls(layers):
        optimizers = (stepped(model, OPTIMIZERS[name]) for model in models(layers))
        ours, theirs = (python_calls_of(lambda o=o: (o.step(), o.zero_grad())) for o in optimizers)
        return ours - theirs

    added = extra_calls(2 + LAYERS) - extra_calls(2)
    assert added["__torch_function__"] == LAYERS, added  # For `torch.is_complex`.
    assert added.total() <= most * LAYERS, added


def _scalar(value):
    return torch.tensor(value, device=DEVICE)


def _unscale(w, factor):
    torch._amp_foreach_non_finite_check_and_unscale_([w], _scalar(0.0), _scalar(factor))


SCALINGS = {
    "mul_": lambda w, factor: w.mul_(factor),
    "mul_ by a tensor": lambda w, factor: w.mul_(_scalar(factor)),
    "add_": lambda w, factor: w.add_(w, alpha=factor),
    "foreach_mul_": lambda w, factor: torch._foreach_mul_([w], factor),
    "foreach_mul_ by a tensor": lambda w, factor: torch._foreach_mul_([w], _scalar(factor)),
    "foreach_add_": lambda w, factor: torch._foreach_add_([w], [w], alpha=factor),
    "unscale": _unscale,
}


@pytest.mark.parametrize("name", SCALINGS)
@pytest.mark.parametrize("factor", [0.5, 0.0, -0.0, -3.0, math.inf, math.nan])
def test_no_factor_changes_a_bit_of_the_background(name, factor):
    ours, theirs = pair((5, 6), dtype=torch.float32)
    weight = nn.Parameter(ours)
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", st.SparsityWarning)
        for tensor in (weight, theirs):
            SCALINGS[name](tensor, factor)
    assert_equal(weight, theirs.where(weight.mask(), 0))
    assert not bits(weight._packed.background).any()
    by_a_number = "tensor" not in name and name != "unscale"
    assert len(caught) == (by_a_number and not math.isfinite(factor))


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
def test_a_fused_step_that_unscales_resets_the_gradients_background(kind):
    model, _ = models(1)
    optimizer = kind(model.parameters(), fused=True)
    optimizer.grad_scale, optimizer.found_inf = _scalar(0.0), _scalar(0.0)  # A scale that has underflowed.
    optimizer.step()
    weight = model[0].weight
    assert not weight.grad.values().isfinite().any()
    assert weight.grad.background() == 0 and weight.background() == 0


def test_a_new_mask_frees_the_old_values_and_gets_its_own_background_reset():
    model, _ = models(1)
    optimizer = stepped(model, partial(optim.Adam, eps=0, foreach=True))  # The update there is 0 / 0.
    weight = model[0].weight
    old_memory = weakref.ref(weight._packed.values.untyped_storage())
    st.sparsify(model, {"0.weight": weight.mask().triu()}, optimizer=optimizer)
    assert old_memory() is None
    optimizer.step()
    assert weight.background() == 0


def test_a_gradient_can_be_set_cleared_and_deleted():
    weight = models(1)[0][0].weight
    weight.grad = weight.mask().float()
    assert_packed_like(weight.grad, weight)
    assert not weight.is_sparse and not weight.grad.is_sparse
    del weight.grad
    assert weight.grad is None
