"""`sparsify` and `densify`."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import sparsetensor as st
from tests import architectures
from tests.reference import (
    Reference,
    adamw,
    assert_close,
    assert_equal,
    assert_matches,
    assert_packed_like,
    random_mask,
    sgd,
    step,
    train_both,
)


def listing(model):
    return [(name, id(p), p.requires_grad) for name, p in model.named_parameters(remove_duplicate=False)]


@pytest.mark.equivalence
@pytest.mark.parametrize("name", architectures.NAMES)
def test_identity_order_names_and_ties_are_kept_both_ways(name):
    model, make_inputs = architectures.build(name)
    list(model.parameters())[-1].requires_grad_(False)
    before, mask = listing(model), random_mask(model)
    reference = Reference(model, mask)
    assert st.sparsify(model, mask) is model and listing(model) == before
    assert {n for n, p in model.named_parameters() if isinstance(p, st.SparseTensor)} == set(mask)
    assert all(isinstance(p, nn.Parameter) for p in model.parameters())
    train_both(model, reference, make_inputs, steps=1)

    assert st.densify(model) is model and listing(model) == before
    for ours, theirs in zip(model.parameters(), reference.model.parameters()):
        assert type(ours) is nn.Parameter and type(ours.grad) is type(theirs.grad)
        assert_close(ours, theirs, ulps=256)
    step(model, sgd(model.parameters()), make_inputs())
    assert any(model.get_parameter(n)[~keep].any() for n, keep in mask.items())


def test_other_wrong_arguments():
    mask = {"weight": torch.eye(2)}
    with pytest.raises(st.MaskError, match="must be a dict"):
        st.sparsify(nn.Linear(2, 2), torch.eye(2))
    with pytest.raises(st.MaskError, match="complex64"):
        st.sparsify(nn.Linear(2, 2, dtype=torch.complex64), mask)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        st.sparsify(mask, nn.Linear(2, 2))
    with pytest.raises(TypeError, match="Optimizer"):
        st.sparsify(nn.Linear(2, 2), mask, optimizer="adam")


@pytest.mark.parametrize("hold", [lambda p: p.t(), lambda p: (p * p).sum(), weakref.ref])
def test_a_held_parameter_is_named_and_nothing_changes(hold):
    model, _ = architectures.build("linear")
    holder = hold(model[2].weight)
    with pytest.raises(RuntimeError, match=r"'2\.weight' is still held"):
        st.sparsify(model, random_mask(model))
    assert all(type(p) is nn.Parameter for p in model.parameters())
    del holder
    assert isinstance(st.sparsify(model, random_mask(model))[2].weight, st.SparseTensor)


@pytest.mark.equivalence
@pytest.mark.parametrize("make", [sgd, adamw])
@pytest.mark.parametrize("pack_state", [False, True])
def test_training_goes_on_with_the_same_optimizer_through_ever_tighter_masks(make, pack_state):
    model, make_inputs = architectures.build("linear")
    reference = Reference(model, {"0.weight": torch.ones(7, 6), "2.weight": torch.ones(3, 7)})
    ours, theirs = make(model.parameters()), reference.optimizer(make)
    scores = {name: torch.rand(p.shape) for name, p in model.named_parameters() if p.dim() > 1}
    sizes = []
    for density in (None, 0.6, 0.4, 0.2):
        if density is not None:
            mask = {name: score < density for name, score in scores.items()}
            st.sparsify(model, mask, optimizer=ours if pack_state else None)
            reference.masks = {reference.model.get_parameter(name): keep for name, keep in mask.items()}
            reference.mask_weights()
            assert_packed_like(model[0].weight.grad, model[0].weight)
        for _ in range(2):
            inputs = make_inputs()
            output = step(model, ours, inputs)  # Left alive, as a user's last loss is.
            assert_close(output, step(reference.model, theirs, inputs), ulps=256)
        if density is not None:
            assert_matches(model, reference)
        sizes.append(st.summary(model, ours).packed_bytes)
    if pack_state:
        assert sizes == sorted(set(sizes), reverse=True)
        for value in ours.state[model[0].weight].values():
            if value.dim():
                assert_packed_like(value, model[0].weight)
    st.densify(model, ours)
    assert all(type(value) is torch.Tensor for state in ours.state.values() for value in state.values())


def test_regrown_weights_start_at_zero():
    layer = st.sparsify(nn.Linear(3, 3), {"weight": torch.eye(3)})
    before = layer.weight.to_dense()
    st.sparsify(layer, {"weight": torch.ones(3, 3).tril()})
    assert layer.weight.nnz == 6
    assert_equal(layer.weight, before)


@pytest.mark.equivalence
def test_sparsify_under_inference_mode_leaves_a_trainable_model():
    model, make_inputs = architectures.build("linear")
    mask = random_mask(model)
    reference = Reference(model, mask)
    with torch.inference_mode():
        st.sparsify(model, mask)
    train_both(model, reference, make_inputs)


def test_memory_is_freed_without_the_garbage_collector():
    model, make_inputs = architectures.build("linear")
    gc.disable()
    try:
        dense = weakref.ref(model[0].weight.untyped_storage())
        st.sparsify(model, random_mask(model))
        assert dense() is None
        model(make_inputs()).sum().backward()
        packed = [weakref.ref(t._packed.values) for t in (model[0].weight, model[0].weight.grad)]
        del model
        assert [ref() for ref in packed] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("mask", [None, {"weight": torch.eye(2)}])
def test_meta_and_lazy_parameters_get_a_way_out(mask):
    with pytest.raises(st.MaskError, match=r"'weight' is on the meta device.*sparsetensor\.load"):
        st.sparsify(nn.Linear(2, 2, device="meta"), mask)
    with pytest.raises(st.MaskError, match=r"'weight' is lazy.*forward pass"):
        st.sparsify(nn.LazyLinear(2), mask)


@pytest.mark.parametrize(
    ("dtype", "density", "frozen", "warns"),
    [
        (torch.bfloat16, 0.5, True, False),
        (torch.bfloat16, 0.93, True, False),
        (torch.bfloat16, 0.95, True, True),
        (torch.bfloat16, 0.95, False, False),
        (torch.float32, 0.96, True, False),
        (torch.float32, 0.98, True, True),
    ],
)
def test_a_warning_when_packing_frozen_weights_costs_more_than_it_saves(dtype, density, frozen, warns):
    layer = nn.Linear(100, 100, dtype=dtype).requires_grad_(not frozen)
    with pytest.warns(st.SparsityWarning, match="costs more than it saves") if warns else nullcontext():
        st.sparsify(layer, st.pruning.magnitude(layer, 1 - density))
    assert layer.weight.nnz == density * 10_000


def test_rounds_of_pruning_then_a_rewind_to_the_dense_start():
    model, make_inputs = architectures.build("linear", width=60)
    start, optimizer, sizes = copy.deepcopy(model.state_dict()), adamw(model.parameters()), []
    weight = model[0].weight
    for sparsity in (0.7, 0.8, 0.9):
        step(model, optimizer, make_inputs())
        before = [t.detach().to_dense().clone() for t in (weight, optimizer.state[weight]["exp_avg"])]
        mask = st.pruning.magnitude(model, sparsity, budget="uniform")
        st.sparsify(model, mask, optimizer=optimizer)
        for now, then in zip((weight, optimizer.state[weight]["exp_avg"]), before):
            assert_equal(now, then * mask["0.weight"])
        sizes.append(st.summary(model, optimizer).packed_bytes)
    assert sizes[0] > sizes[1] > sizes[2]
    with pytest.warns(st.SparsityWarning, match="rewinding"):
        model.load_state_dict(start)
    assert torch.equal(weight.mask(), mask["0.weight"])
    assert_equal(weight, start["0.weight"] * mask["0.weight"])
    step(model, optimizer, make_inputs())
