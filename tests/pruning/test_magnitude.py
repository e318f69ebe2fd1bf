import copy
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as s
from torch import nn
from torch.nn.utils import prune

import sparsetensor as st
from sparsetensor.pruning import selection
from tests.reference import DEVICE, DTYPES


def by_sorting(weights, sparsity):
    scores = torch.cat([weight.detach().abs().double().flatten() for weight in weights])
    keep = torch.ones_like(scores, dtype=torch.bool)
    keep[scores.argsort(stable=True)[: round(sparsity * len(scores))]] = False
    return keep


layers = s.tuples(
    s.integers(0, 9), s.integers(1, 9), s.sampled_from(DTYPES), s.sampled_from([1e-30, 0.01, 1, 1e30])
)


@given(
    s.lists(layers, min_size=1, max_size=4), s.floats(0, 1), s.booleans(), s.booleans(), s.integers(0, 2**31)
)
def test_it_equals_a_stable_sort(layers, sparsity, uniform, tied, seed):
    torch.manual_seed(seed)
    model = nn.ParameterList()
    for rows, columns, dtype, scale in layers:
        weight = torch.randn(columns, rows, dtype=torch.float64).T
        model.append(((weight.round() if tied else weight) * scale).to(DEVICE, dtype))
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore", st.SparsityWarning)
        patch.setattr(selection, "_CHUNK", 30)
        mask = st.pruning.magnitude(model, sparsity, budget="uniform" if uniform else "global")
    expected = [by_sorting(group, sparsity) for group in ([[w] for w in model] if uniform else [model])]
    assert torch.equal(torch.cat([keep.flatten() for keep in mask.values()]), torch.cat(expected))


def test_it_equals_torchs_global_pruning_and_leaves_the_model_alone():
    model = nn.Sequential(nn.Linear(30, 40), nn.LayerNorm(40), nn.Conv1d(4, 9, 3))
    before = copy.deepcopy(model)
    mask = st.pruning.magnitude(model, 0.8)
    assert all(torch.equal(p, q) for p, q in zip(model.parameters(), before.parameters()))
    prune.global_unstructured([(model[0], "weight"), (model[2], "weight")], prune.L1Unstructured, amount=0.8)
    assert list(mask) == ["0.weight", "2.weight"]
    assert all(torch.equal(keep, model.get_buffer(name + "_mask").bool()) for name, keep in mask.items())


def test_on_a_sparse_model_pruned_entries_go_before_kept_zeros():
    layer = nn.Linear(2, 2)
    nn.init.zeros_(layer.weight)
    st.sparsify(layer, {"weight": torch.eye(2)})
    assert torch.equal(st.pruning.magnitude(layer, 0.5)["weight"], torch.eye(2).bool())


def test_an_emptied_layer_gives_a_warning():
    model = nn.Sequential(nn.Embedding(100, 20), nn.Linear(20, 2))
    with pytest.warns(st.SparsityWarning, match=r"no weight of '1\.weight'.*uniform") as caught:
        st.pruning.magnitude(model, 0.9)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("sparsity", [90, -0.1, float("nan"), "0.9", True, None])
def test_a_wrong_sparsity(sparsity):
    with pytest.raises(ValueError, match="from 0 to 1"):
        st.pruning.magnitude(nn.Linear(2, 2), sparsity)


def test_other_wrong_arguments():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="'global' or 'uniform'"):
        st.pruning.magnitude(layer, 0.5, budget="layer")
    with pytest.raises(ValueError, match="no floating-point parameter"):
        st.pruning.magnitude(nn.LayerNorm(3), 0.5)
    layer.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="'weight' holds NaN"):
        st.pruning.magnitude(layer, 0.5)
