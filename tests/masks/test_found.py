"""`sparsify(model)` without a mask, and models that PyTorch is pruning."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn.utils import parametrizations, prune

import sparsetensor as st
from tests import architectures
from tests.reference import (
    Reference,
    assert_close,
    assert_equal,
    masks_of,
    random_mask,
    sgd,
    step,
    train_both,
)


def as_lists(mask):
    return {name: keep.tolist() for name, keep in mask.items()}


@pytest.mark.equivalence
@pytest.mark.parametrize("name", architectures.NAMES)
def test_zeros_become_the_mask(name):
    model, make_inputs = architectures.build(name)
    model = copy.deepcopy(Reference(model, random_mask(model)).model)
    mask = {name: p != 0 for name, p in model.named_parameters() if p.dim() > 1}
    reference = Reference(model, mask)
    assert masks_of(st.sparsify(model)) == as_lists(mask)
    train_both(model, reference, make_inputs)


def test_what_merely_has_zeros_stays_dense():
    names = ("pruned", "lora_B", "trained")
    model = nn.ModuleDict({name: nn.Linear(100, 100) for name in names})
    model["embed"] = nn.Embedding(20, 8, padding_idx=3)
    with torch.no_grad():
        model["pruned"].weight[:, ::2] = 0
        model["pruned"].bias[:90] = 0
        model["lora_B"].weight.zero_()
        model["trained"].weight[0, :5] = 0
    assert list(masks_of(st.sparsify(model))) == ["pruned.weight"]


def test_an_unpruned_model_gets_a_warning():
    with pytest.warns(st.SparsityWarning, match="nothing was packed"):
        assert not masks_of(st.sparsify(nn.Linear(4, 4)))


def test_a_packed_model_tightens_to_its_nonzeros():
    layer = st.sparsify(nn.Linear(4, 4), {"weight": torch.ones(4, 4).tril()})
    assert st.sparsify(layer).weight.nnz == 10
    layer.weight.data[3] = 0
    assert st.sparsify(layer).weight.nnz == 6


def with_prune(model, mask):
    for name, keep in mask.items():
        path, _, leaf = name.rpartition(".")
        prune.custom_from_mask(model.get_submodule(path), leaf, keep.to(model.get_parameter(name).device))


@pytest.mark.equivalence
@pytest.mark.parametrize("name", ["linear", "conv", "gru", "experts"])
@pytest.mark.parametrize("mask_from", [lambda model: None, nn.Module.state_dict])
def test_live_prune_is_taken_over_with_its_optimizer(name, mask_from):
    model, make_inputs = architectures.build(name)
    mask = random_mask(model)
    reference = Reference(model, mask)
    identities = {name: id(p) for name, p in model.named_parameters()}
    ours, theirs = sgd(model.parameters()), reference.optimizer(sgd)
    with_prune(model, mask)
    for number in range(4):
        if number == 2:
            st.sparsify(model, mask_from(model), optimizer=ours)
        inputs = make_inputs()
        assert_close(step(model, ours, inputs), step(reference.model, theirs, inputs), ulps=256)
    assert {name: id(p) for name, p in model.named_parameters()} == identities
    assert masks_of(model) == as_lists(mask) and not prune.is_pruned(model) and not list(model.buffers())


def test_a_new_mask_for_a_live_pruned_weight_does_not_bring_back_its_unzeroed_values():
    layer = nn.Linear(3, 3)
    prune.custom_from_mask(layer, "weight", torch.eye(3))
    expected = layer.weight.detach().clone()
    st.sparsify(layer, {"weight": torch.ones(3, 3).tril()})
    assert layer.weight.nnz == 6
    assert_equal(layer.weight, expected)


def test_torchs_prune_can_tighten_a_packed_model():
    layer = st.sparsify(nn.Linear(10, 10), {"weight": torch.arange(100).view(10, 10) % 2})
    prune.l1_unstructured(layer, "weight", 0.8)
    expected = layer.weight.detach().to_dense()
    assert st.sparsify(layer).weight.nnz == 20
    assert_equal(layer.weight, expected)


def test_a_wrong_mask_leaves_live_pruning_in_place():
    model, make_inputs = architectures.build("linear")
    with_prune(model, random_mask(model))
    inputs = make_inputs()
    before = model(inputs).detach()
    with pytest.raises(st.MaskError, match="shape"):
        st.sparsify(model, {"0.weight": torch.ones(7, 6), "2.weight": torch.ones(1)})
    assert prune.is_pruned(model[0]) and torch.equal(model(inputs), before)


def with_ao(model, names):
    sparsifier = WeightNormSparsifier(0.5, sparse_block_shape=(1, 1), zeros_per_block=1)
    sparsifier.prepare(model, [{"tensor_fqn": name} for name in names])
    sparsifier.step()
    return sparsifier


@pytest.mark.equivalence
@pytest.mark.parametrize("mask_from", [lambda s: None, lambda s: s.state, lambda s: s.state_dict()])
def test_live_torch_ao_pruning_is_taken_over(mask_from):
    model, make_inputs = architectures.build("linear")
    plain, weight = copy.deepcopy(model), model[0].weight
    sparsifier = with_ao(model, ["0.weight", "2.weight"])
    mask = {f"{i}.weight": model[i].parametrizations.weight[0].mask.bool() for i in (0, 2)}
    st.sparsify(model, mask_from(sparsifier))
    assert masks_of(model) == as_lists(mask) and model[0].weight is weight and type(model[0]) is nn.Linear
    reference = Reference(plain, mask)
    ours, theirs = sgd(model.parameters()), reference.optimizer(sgd)
    for inputs in (make_inputs(), make_inputs()):
        assert_close(step(model, ours, inputs), step(reference.model, theirs, inputs), ulps=256)


def test_torch_ao_pruning_under_another_parametrization_is_refused():
    model = nn.Sequential(nn.Linear(4, 4))
    with_ao(model, ["0.weight"])
    parametrizations.spectral_norm(model[0])
    with pytest.raises(st.MaskError, match=r"'0\.weight' has several parametrizations"):
        st.sparsify(model)
