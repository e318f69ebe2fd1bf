"""A model with a mask of each encoding, through everything that touches masks, against the reference."""

import copy

import pytest
import torch
from torch import nn

import sparsetensor as st
from sparsetensor.distributed import fully_shard
from tests.distributed.test_ddp import WAYS, train_on_shards, wrapped
from tests.distributed.test_fsdp import assert_saves_as, by_ndim, can_shard, train
from tests.processes import run_ranks
from tests.pruning.test_schedules import largest, remask
from tests.reference import (
    BACKENDS,
    DEVICE,
    adamw,
    assert_close,
    assert_matches,
    assert_same_state,
    step,
    through_a_file,
    train_both,
    twins,
)
from tests.tensor.test_compile import train_compiled


def blank(device=DEVICE):
    layers = nn.Embedding(70, 90), nn.Linear(90, 110), nn.Tanh(), nn.Linear(110, 60)
    return nn.Sequential(*layers).to(device, torch.float64)


def encodings(model):
    return [p._packed.pattern.is_bitmask for p in model.parameters() if p.dim() > 1]


def mixed(bitmasks=(False, True, False), device=DEVICE):
    """The model, its reference, and a maker of inputs."""
    model = blank(device)
    weights = [(name, p) for name, p in model.named_parameters() if p.dim() > 1]
    mask = {name: torch.rand(p.shape) < (0.5 if bits else 0.02) for (name, p), bits in zip(weights, bitmasks)}
    model, reference = twins(model, mask)
    assert encodings(model) == list(bitmasks)
    return model, reference, lambda: torch.randint(70, (3, 5)).to(device)


each_mix = pytest.mark.parametrize("bitmasks", [(False, True, False), (True, False, True)])


@pytest.mark.equivalence
@each_mix
@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_training(bitmasks, backend, device):
    for route in ["dense", "sparse"][: 1 + (backend == "cpu")]:
        with st.backend(backend), st.route(route):
            train_both(*mixed(bitmasks, device), adamw, steps=2)


@pytest.mark.equivalence
def test_one_compiled_graph_serves_both_encodings():
    torch.compiler.reset()
    for bitmasks in [(False, True, False), (True, False, True), (False, True, False)]:
        model, reference, make_inputs = mixed(bitmasks)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        train_compiled(compiled, model, reference, make_inputs, steps=2)


@pytest.mark.equivalence
def test_gradual_pruning_crosses_from_a_bitmask_to_indices():
    model = blank()
    dense, pruner = (
        copy.deepcopy(model),
        st.pruning.Gradual(model, 0.98, start=1, end=4, every=1, initial=0.5, include="*"),
    )
    _, reference = twins(dense, {name: p.mask() for name, p in model.named_parameters() if p.dim() > 1})
    ours, theirs, seen = adamw(model.parameters()), reference.optimizer(adamw), []
    for _ in range(6):
        inputs = torch.randint(70, (3, 5)).to(DEVICE)
        step(model, ours, inputs), step(reference.model, theirs, inputs)
        assert_matches(model, reference, 1024)
        pruner.step(ours)
        seen.append(encodings(model))
        for packed, weight in zip(model.parameters(), reference.model.parameters()):
            if weight in reference.masks:
                remask(reference, theirs, weight, largest(weight.abs(), packed.nnz))
    assert seen[0] == [True] * 3 and seen[-1] == [False] * 3


@pytest.mark.parametrize(("sparsity", "is_bitmask"), [(0.5, True), (0.98, False)])
def test_regrowth_takes_the_largest_gradients(sparsity, is_bitmask):
    layer, x = nn.Linear(90, 110).to(DEVICE, torch.float64), torch.randn(200, 90).to(DEVICE, torch.float64)
    pruner = st.pruning.RigL(layer, sparsity, end=10**9, every=1, budget="uniform")
    optimizer, old = adamw(layer.parameters()), layer.weight.mask()
    unmasked = st.densify(copy.deepcopy(layer))
    (unmasked(x) - 0.5).square().mean().backward()
    step(layer, optimizer, x)
    swaps, trained = round(int(old.sum()) * 0.3), layer.weight.detach().to_dense()
    survivors = largest(trained.abs() + old, int(old.sum()) - swaps)
    grown = largest(unmasked.weight.grad.abs().masked_fill(survivors, -1), swaps)
    assert pruner.step(optimizer) and encodings(layer) == [is_bitmask]
    assert torch.equal(layer.weight.mask(), survivors | grown)
    assert_close(layer.weight * survivors, trained * survivors)


@each_mix
def test_files(bitmasks, tmp_path):
    model, _, _ = mixed(bitmasks)
    st.save(model, tmp_path / "model.safetensors")
    for loaded in (
        st.load(blank(), tmp_path / "model.safetensors"),
        through_a_file(model, weights_only=False),
    ):
        assert_same_state(loaded, model)
        assert encodings(loaded) == list(bitmasks)


def _across_ranks(rank, folder):
    for way in WAYS:
        model, reference, make_inputs = mixed()
        train_on_shards(wrapped(model, way)[0], reference, make_inputs, steps=2)
    if not can_shard(2):
        return
    model, reference, make_inputs = mixed()
    fully_shard(model)
    train(model, by_ndim(model.parameters()), make_inputs, range(2))
    train(reference.model, reference.optimizer(by_ndim), make_inputs, range(2), sharded=False)
    assert_saves_as(model, reference, folder / "model.safetensors", blank())


@pytest.mark.equivalence
def test_ddp_and_fsdp(tmp_path):
    run_ranks(_across_ranks, tmp_path)
