"""`sparsify` and `densify`."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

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
    twins,
)


def listing(model):
    return [(name, id(p), p.requires_grad) for name, p in model.named_parameters(remove_duplicate=False)]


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


@pytest.mark.parametrize("name", ["embed.weight", "head.weight"])
def test_a_tied_weight_takes_its_mask_under_either_name(name):
    model, make_inputs = architectures.build("tied")
    train_both(*twins(model, {name: torch.rand(11, 6) < 0.5}), make_inputs)


@pytest.mark.parametrize(
    "form", [torch.Tensor.int, torch.Tensor.half, torch.Tensor.numpy, torch.Tensor.tolist]
)
def test_masks_of_zeros_and_ones(form):
    mask = torch.rand(3, 4) < 0.5
    assert torch.equal(st.sparsify(nn.Linear(4, 3), {"weight": form(mask)}).weight.mask(), mask)


def test_a_later_change_to_the_mask_tensor_has_no_effect():
    mask = np.eye(3, dtype=bool)[::-1]
    layer = st.sparsify(nn.Linear(3, 3), {"weight": mask})
    mask[:] = True
    assert layer.weight.indices().tolist() == [2, 4, 6]


ONES = torch.ones(11, 6)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"embed.wieght": ONES}, "no parameter 'embed.wieght': did you mean 'embed.weight'"),
        ({3: ONES}, "keys must be parameter names"),
        ({"embed.weight": ONES.T}, r"'embed.weight' has shape \(6, 11\), not \(11, 6\): transpose"),
        ({"embed.weight": ONES[:1]}, r"shape \(1, 6\)"),
        ({"embed.weight": ONES * 0.5}, r"'embed.weight' holds 0.5"),
        ({"embed.weight": ONES * torch.nan}, "holds nan"),
        ({"embed.weight": -ONES.long()}, "holds -1"),
        ({"embed.weight": None}, "is a NoneType"),
        ({"embed.weight": "all"}, "is a str"),
        ({"embed.weight": ONES.to("meta")}, "meta device"),
        ({"embed.weight": ONES, "head.weight": ONES.tril()}, "'embed.weight' and 'head.weight' are one tied"),
    ],
)
def test_a_wrong_mask_raises_before_anything_changes(bad, message):
    model, _ = architectures.build("tied")
    before = [p.clone() for p in model.parameters()]
    with pytest.raises(st.MaskError, match=message):
        st.sparsify(model, {"mix.weight": torch.eye(6), **bad})
    assert all(type(p) is nn.Parameter and torch.equal(p, q) for p, q in zip(model.parameters(), before))


def test_other_wrong_arguments():
    mask = {"weight": torch.eye(2)}
    with pytest.raises(st.MaskError, match="must be a dict"):
        st.sparsify(nn.Linear(2, 2), torch.eye(2))
    with pytest.raises(st.MaskError, match="meta device"):
        st.sparsify(nn.Linear(2, 2, device="meta"), mask)
    with pytest.raises(st.MaskError, match=r"prune\.remove"):
        st.sparsify(prune.identity(nn.Linear(2, 2), "weight"), mask)
    with pytest.raises(st.MaskError, match="lazy"):
        st.sparsify(nn.LazyLinear(2), mask)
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
