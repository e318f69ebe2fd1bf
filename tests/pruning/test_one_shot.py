"""The one-shot masks, against sorting, PyTorch's pruning and torchao's."""

import copy
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as s
from torch import nn
from torch.nn.utils import prune

import sparsetensor as st
from examples.byte_gpt import GPT
from sparsetensor.pruning import selection
from tests import architectures
from tests.reference import DEVICE, DTYPES, assert_same_state


def by_sorting(weights, sparsity):
    """Return the flat mask that a stable sort of all these weights' magnitudes gives."""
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
    groups = [[weight] for weight in model] if uniform else [model]
    expected = torch.cat([by_sorting(group, sparsity) for group in groups]).split([w.numel() for w in model])
    if sparsity == 1 or all(keep.any() for keep in expected if keep.numel()):
        assert all(
            torch.equal(keep.flatten(), same) for keep, same in zip(mask.values(), expected, strict=True)
        )
    else:
        assert all(keep.any() for keep in mask.values() if keep.numel())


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


def test_a_layer_that_would_be_emptied_is_spared_with_a_warning():
    model = nn.Sequential(nn.Embedding(100, 20), nn.Linear(20, 20))
    model[1].weight.data /= 100
    with pytest.warns(st.SparsityWarning, match=r"no weight of '1\.weight'.*uniform") as caught:
        mask = st.pruning.magnitude(model, 0.9)
    assert caught[0].filename == __file__
    assert [int(keep.sum()) for keep in mask.values()] == [236, 4]


@given(s.lists(s.lists(s.integers(0, 12), min_size=2, max_size=4), min_size=1, max_size=5), s.floats(0, 1))
def test_erk_keeps_the_exact_count_in_proportion_to_the_dimensions(shapes, sparsity):
    model = nn.ParameterList(torch.ones(shape) for shape in shapes)
    mask = list(st.pruning.random(model, sparsity, budget="erk").values())
    total, layers = sum(w.numel() for w in model), sum(w.numel() > 0 for w in model)
    assert sum(int(keep.sum()) for keep in mask) == max(
        total - round(sparsity * total), layers * (sparsity < 1)
    )
    rates = [(int(keep.sum()) - 1, sum(keep.shape)) for keep in mask if not keep.all()]
    assert all((a - 1.5) / m <= (b + 1.5) / n for a, m in rates for b, n in rates)


def loss_of(model, batch):
    return (model(batch) - 0.5).square().mean()


METHODS = {
    "magnitude": lambda model, sparsity, batches, **options: st.pruning.magnitude(model, sparsity, **options),
    "random": lambda model, sparsity, batches, **options: st.pruning.random(model, sparsity, **options),
    "snip": partial(st.pruning.snip, loss_fn=loss_of),
    "wanda": st.pruning.wanda,
    "wanda by rows": lambda *args, budget: st.pruning.wanda(*args, budget="row", power=1),
}


@pytest.mark.filterwarnings("ignore:no batch reaches 'experts")  # They are used through an einsum.
@pytest.mark.parametrize("architecture", architectures.NAMES)
@pytest.mark.parametrize("method", METHODS)
def test_each_method_prunes_a_dense_and_then_a_sparse_model_and_changes_nothing(method, architecture):
    model, make_inputs = architectures.build(architecture)
    batches, before = [make_inputs(), make_inputs()], None
    for sparsity in (0.4, 0.7):
        loss_of(model, batches[0]).backward()
        untouched, grads, generator = (
            copy.deepcopy(model),
            [p.grad for p in model.parameters()],
            torch.get_rng_state(),
        )
        mask = METHODS[method](model, sparsity, iter(batches), budget="uniform")
        assert_same_state(model, untouched)
        assert all(p.grad is grad for p, grad in zip(model.parameters(), grads)) and model.training
        assert torch.equal(generator, torch.get_rng_state())
        for name, keep in mask.items():
            assert (~keep).sum() == round(sparsity * keep.numel())
            assert before is None or not (keep & ~before[name]).any()
        st.sparsify(model, before := mask)


def test_random_masks_follow_their_seed_alone_and_favour_no_place():
    model = nn.Sequential(nn.Linear(500, 400), nn.Linear(500, 400))
    first = st.pruning.random(model, 0.9)
    torch.manual_seed(1)
    assert torch.equal(st.pruning.random(model, 0.9)["1.weight"], first["1.weight"])
    for other in (first["1.weight"], st.pruning.random(model, 0.9, seed=1)["0.weight"]):
        assert (first["0.weight"] & other).float().mean() == pytest.approx(0.01, abs=0.001)
    assert first["0.weight"][:200].float().mean() == pytest.approx(0.1, abs=0.003)


def test_snip_is_weight_times_the_summed_gradient_also_when_frozen():
    model = nn.Sequential(nn.Linear(9, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 7)).double()
    untouched, batches = copy.deepcopy(model), list(torch.randn(3, 5, 9, dtype=torch.float64))
    mask = st.pruning.snip(model.requires_grad_(False), 0.6, batches, loss_of)
    assert_same_state(model, untouched)
    assert not any(p.requires_grad or p.grad is not None for p in model.parameters())
    sum(loss_of(untouched, batch) for batch in batches).backward()
    expected = by_sorting([untouched[n].weight * untouched[n].weight.grad for n in (0, 3)], 0.6)
    assert torch.equal(torch.cat([keep.flatten() for keep in mask.values()]), expected)
    with pytest.raises(TypeError, match="loss_fn"):
        st.pruning.snip(model, 0.5, batches)
    with pytest.raises(ValueError, match="empty"):
        st.pruning.snip(model, 0.5, [], loss_of)
    with pytest.raises(TypeError, match=r"pass \[batch\]"):
        st.pruning.wanda(model, 0.5, batches[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_wanda_equals_torchaos():
    from torchao.sparsity import WandaSparsifier

    model = nn.Sequential(nn.Linear(40, 50), nn.GELU(), nn.Linear(50, 20))
    batches = list(torch.randn(3, 4, 7, 40) * torch.rand(40))
    mask, theirs = st.pruning.wanda(model, 0.75, batches), WandaSparsifier(0.75)
    theirs.prepare(model, config=None)
    for batch in batches:
        model(batch)
    theirs.step()
    for n in (0, 2):
        assert torch.equal(mask[f"{n}.weight"], model[n].parametrizations.weight[0].mask.bool())


def test_wanda_by_rows_and_n_of_m_know_where_a_layers_inputs_lie():
    from transformers.pytorch_utils import Conv1D

    linear, transposed, conv = nn.Linear(12, 6), Conv1D(6, 12), nn.Conv1d(12, 6, 1)
    transposed.weight.data, conv.weight.data = (
        linear.weight.data.T.contiguous(),
        linear.weight.data[..., None],
    )
    x = torch.randn(30, 12) * torch.rand(12)

    def largest(scores, count):
        return scores >= scores.topk(count).values[..., -1:]

    by_rows = largest(linear.weight.abs() * x.norm(dim=0), 3)
    two_of_four = largest(linear.weight.abs().view(6, 3, 4), 2).view(6, 12)
    for layer, batch, as_linear in (
        (linear, x, torch.squeeze),
        (transposed, x, torch.t),
        (conv, x.T, torch.squeeze),
    ):
        assert torch.equal(
            as_linear(st.pruning.wanda(layer, 0.75, [batch], budget="row", power=1)["weight"]), by_rows
        )
        assert torch.equal(as_linear(st.pruning.n_of_m(layer)["weight"]), two_of_four)
    with pytest.raises(ValueError, match=r"'weight' has 12 inputs.*exclude"):
        st.pruning.n_of_m(linear, 2, 8)


def test_layers_are_chosen_by_name_pattern_type_or_module():
    model = GPT(2, 8, 2, 4)
    model.head.weight = model.tokens.weight

    def chosen(**options):
        return [name.removesuffix(".weight") for name in st.pruning.random(model, 0.5, **options)]

    assert chosen(include="up") == chosen(include="blocks.*.up.weight") == ["blocks.0.up", "blocks.1.up"]
    assert chosen(include=nn.Embedding) == chosen(exclude=model.blocks) == ["tokens", "positions"]
    assert chosen(exclude=["head", "blocks.0", "qkv", "blocks.1.[ud]*"]) == ["positions", "blocks.1.out"]
    with pytest.raises(ValueError, match="did you mean 'head'"):
        chosen(exclude="haed")
    with pytest.raises(ValueError, match="include and exclude leave"):
        chosen(include=nn.LayerNorm)
    with pytest.raises(TypeError, match="modules of the model"):
        chosen(exclude=nn.Linear(2, 2))


@given(s.integers(0, 100_000), s.floats(0, 1.1), s.sampled_from([1, 3, 10**6]), s.integers(0, 99))
def test_the_top_positions_are_those_of_a_stable_sort(length, share, levels, seed):
    torch.manual_seed(seed)
    scores, count = torch.randint(levels, (length,)).float(), int(share**3 * length)
    order = scores.argsort(stable=True).flip(0)[:count]
    assert torch.equal(selection.top_positions(scores, count), order[scores[order] > 0].sort().values)


@pytest.mark.parametrize("sparsity", [90, -0.1, float("nan"), "0.9", True, None])
def test_a_wrong_sparsity(sparsity):
    with pytest.raises(ValueError, match="from 0 to 1"):
        st.pruning.magnitude(nn.Linear(2, 2), sparsity)


def test_other_wrong_arguments():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="'global', 'uniform', 'erk'"):
        st.pruning.magnitude(layer, 0.5, budget="layer")
    with pytest.raises(ValueError, match="no floating-point parameter"):
        st.pruning.magnitude(nn.LayerNorm(3), 0.5)
    layer.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="'weight' holds NaN"):
        st.pruning.magnitude(layer, 0.5)


def test_labels_in_a_batch_and_a_loss_module_are_explained():
    layer, batches = nn.Linear(4, 4), [[torch.randn(2, 4), torch.zeros(2)]]
    for method in (st.pruning.wanda, st.pruning.snip):
        with pytest.raises(TypeError, match="If one is the labels"):
            method(layer, 0.5, batches)
    with pytest.raises(TypeError, match="takes the model and a batch"):
        st.pruning.snip(layer, 0.5, batches, nn.MSELoss())
