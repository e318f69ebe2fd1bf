"""`Gradual` and `RigL`, against the same rules written out on the dense reference."""

import copy
import gc
import math
import weakref
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import sparsetensor as st
from sparsetensor.pruning import Gradual, RigL
from sparsetensor.pruning.regrowth import TruncatedGradient
from tests import architectures
from tests.integrations.language_models import language_model
from tests.processes import run_ranks
from tests.reference import (
    Reference,
    adamw,
    assert_matches,
    assert_same_state,
    assert_state_packed,
    masks_of,
    sgd,
    step,
    through_a_file,
)

PRUNERS = {
    "gradual": lambda model: Gradual(model, 0.8, start=1, end=8, every=2, include="*"),
    "rigl": lambda model: RigL(model, 0.7, end=9, every=2, budget="uniform", include="*"),
    "set": lambda model: RigL(model, 0.7, end=9, every=2, budget="uniform", regrow="random", include="*"),
}


@pytest.fixture(autouse=True, scope="module")
def no_pruner_outlives_these_tests():
    yield
    gc.collect()


def largest(scores, count):
    """Return a mask of the `count` largest scores. Of equal ones, the later are kept."""
    keep = torch.zeros(scores.numel(), dtype=torch.bool, device=scores.device)
    keep[scores.flatten().argsort(stable=True).flip(0)[:count]] = True
    return keep.view(scores.shape)


def remask(reference, optimizer, weight, keep):
    """Give a weight of the dense reference a new mask, zeroing the state of all but the survivors."""
    for state in optimizer.state[weight].values():
        if state.dim():
            state *= keep & reference.masks[weight].to(keep.device)
    reference.masks[weight] = keep
    reference.mask_weights()


def reference_of(model, dense):
    """Return the dense reference for a copy of the model from before it was packed, under its masks."""
    return Reference(dense, {name: torch.tensor(keep) for name, keep in masks_of(model).items()})


@pytest.mark.equivalence
@pytest.mark.parametrize("architecture", architectures.NAMES)
def test_gradual_follows_the_cubic_schedule(architecture):
    model, make_inputs = architectures.build(architecture)
    dense, pruner = (
        copy.deepcopy(model),
        Gradual(model, 0.8, start=2, end=7, every=2, initial=0.25, include="*"),
    )
    reference = reference_of(model, dense)
    ours, theirs = adamw(model.parameters()), reference.optimizer(adamw)
    for number in range(1, 10):
        inputs = make_inputs()
        step(model, ours, inputs)
        step(reference.model, theirs, inputs)
        assert_matches(model, reference, 1024)
        assert pruner.step(ours) == (number in (2, 4, 6, 7))
        for weight in reference.masks if number in (2, 4, 6, 7) else ():
            sparsity = 0.8 - 0.55 * (1 - (number - 2) / 5) ** 3
            remask(
                reference,
                theirs,
                weight,
                largest(weight.abs(), weight.numel() - round(sparsity * weight.numel())),
            )
    assert assert_state_packed(ours) == len(reference.masks)


@pytest.mark.equivalence
@pytest.mark.parametrize("route", ["sparse", "dense"])
@pytest.mark.parametrize("architecture", architectures.NAMES)
def test_rigl_grows_where_the_dense_gradient_is_largest(architecture, route):
    model, make_inputs = architectures.build(architecture)
    dense, pruner = copy.deepcopy(model), RigL(model, 0.5, end=7, every=2, budget="uniform", include="*")
    reference, first = reference_of(model, dense), masks_of(model)
    ours, theirs = sgd(model.parameters()), reference.optimizer(sgd)
    for number in range(1, 9):
        inputs, unmasked = make_inputs(), copy.deepcopy(reference.model)
        unmasked.zero_grad()
        (unmasked(inputs) - 0.5).square().mean().backward()
        with st.route(route if inputs.is_cpu else "dense"):
            step(model, ours, inputs)
            step(reference.model, theirs, inputs)
        assert_matches(model, reference, 1024)
        assert pruner.step(ours) == (number in (2, 4, 6))
        for weight, unmasked_weight in zip(reference.model.parameters(), unmasked.parameters()):
            if weight in reference.masks and number in (2, 4, 6):
                old = reference.masks[weight].to(weight.device)
                swaps = round(int(old.sum()) * 0.3 * (1 + math.cos(math.pi * number / 7)) / 2)
                survivors = largest(weight.abs() + old, int(old.sum()) - swaps)
                grown = largest(
                    (unmasked_weight.grad.abs() + old.double() * 1e-300).masked_fill(survivors, -1), swaps
                )
                remask(reference, theirs, weight, survivors | grown)
    assert masks_of(model) != first and assert_state_packed(ours) == len(reference.masks)


def test_a_dense_gradient_exists_for_one_layer_at_a_time_and_only_on_update_steps(monkeypatch):
    seen, add = [], TruncatedGradient.add

    def watched(gradient, grad):
        assert all(earlier() is None for earlier in seen) and type(grad) is torch.Tensor
        seen.append(weakref.ref(grad.untyped_storage()))
        add(gradient, grad)

    monkeypatch.setattr(TruncatedGradient, "add", watched)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    pruner, optimizer, counts, sizes = RigL(model, 0.9, end=99, every=3), adamw(model.parameters()), [], []
    for _ in range(7):
        step(model, optimizer, torch.randn(4, 64))
        pruner.step(optimizer)
        counts.append(len(seen))
        sizes.append(st.summary(model, optimizer).packed_bytes)
    assert counts == [0, 0, 3, 3, 3, 6, 6] and max(sizes) == sizes[0] == sizes[-1] and not pruner._gradients


@pytest.mark.parametrize("regrow", ["gradient", "random"])
@pytest.mark.parametrize("offload", [False, True])
def test_grown_weights_start_at_zero_and_take_no_outsized_steps(regrow, offload):
    layer = nn.Linear(40, 40)
    pruner = RigL(layer, 0.8, end=10**6, every=300, regrow=regrow)
    optimizer = (
        st.optim.HostOffload(layer.parameters(), torch.optim.Adam)
        if offload
        else torch.optim.Adam(layer.parameters())
    )
    inputs, before = torch.randn(64, 40) + 1, layer.weight.mask()
    # With a steady gradient, Adam moves each weight by its learning rate of 0.001 a step.
    for _ in range(300):
        optimizer.zero_grad()
        layer(inputs).mean().backward()
        optimizer.step()
        pruner.step(optimizer)
    new = layer.weight.mask() & ~before
    assert layer.weight.nnz == 320 and new.sum() > 50 and not layer.weight.to_dense()[new].any()
    for _ in range(10):
        optimizer.zero_grad()
        layer(inputs).mean().backward()
        optimizer.step()
    # From a second moment of zero, it would be 0.027.
    assert 0.001 < layer.weight.to_dense()[new].abs().max() < 0.01


def test_an_overflow_or_a_missing_gradient_leaves_the_mask():
    model = nn.ModuleList([nn.Linear(9, 9), nn.Linear(9, 9)])
    pruner, optimizer = RigL(model, 0.7, end=9, every=1), sgd(model.parameters())
    before = masks_of(model)
    (model[0](torch.randn(3, 9)).sum() * torch.inf).backward()
    assert pruner.step(optimizer) and masks_of(model) == before


def test_rigl_adds_up_accumulated_passes_and_sees_through_compilation():
    layer = nn.Linear(20, 20, dtype=torch.float64)
    inputs = torch.randn(5, 20, dtype=torch.float64)
    plain, accumulating, compiled = (copy.deepcopy(layer) for _ in range(3))
    for model, factors in ((plain, [1]), (accumulating, [3, 0]), (compiled, [1])):
        pruner = RigL(model, 0.7, end=9, every=2)
        run = torch.compile(model, backend="aot_eager") if model is compiled else model
        for _ in range(2):
            for factor in factors:
                (run(inputs).square().sum() * factor).backward()
            pruner.step(sgd(model.parameters()))
    assert masks_of(plain) == masks_of(accumulating) == masks_of(compiled)
    assert not torch.equal(plain.weight.mask(), st.pruning.random(layer, 0.7)["weight"])


def test_compilation_comes_back_whichever_pruner_leaves_first():
    gc.collect()
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    layers = [nn.Linear(6, 6) for _ in range(2)]
    pruners = [RigL(layer, 0.5, end=3, every=2) for layer in layers]
    for compiled in ([0, 0], [0, 1]):
        for layer, pruner, expected in zip(layers, pruners, compiled):
            pruner.step(sgd(layer.parameters()))
            assert is_compiled(torch.zeros(())) == expected
    abandoned = RigL(layers[0], end=9, every=1)
    assert not is_compiled(torch.zeros(()))
    del abandoned
    assert is_compiled(torch.zeros(()))


class Run(NamedTuple):
    """The three objects whose state a training run needs to resume."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    pruner: Gradual | RigL

    def train(self, batches):
        for inputs in batches:
            step(self.model, self.optimizer, inputs)
            self.pruner.step(self.optimizer)


def kept_weights_moved(model, earlier):
    """Return whether training, and not pruning alone, has changed some packed weight."""
    return any(
        ((now.to_dense() != then.to_dense()) & (now.to_dense() != 0)).any()
        for now, then in zip(model.parameters(), earlier.parameters(), strict=True)
        if isinstance(now, st.SparseTensor)
    )


@pytest.mark.parametrize("stop", [1, 3, 4])
@pytest.mark.parametrize("kind", PRUNERS)
def test_a_resumed_run_equals_an_unbroken_one(kind, stop):
    def start():
        model, _ = architectures.build("conv")
        model.to(memory_format=torch.channels_last)
        pruner = PRUNERS[kind](model)
        return Run(model, adamw(model.parameters()), pruner)

    unbroken, resumed = start(), start()
    _, make_inputs = architectures.build("conv")
    batches = [make_inputs() for _ in range(10)]
    unbroken.train(batches[:stop])
    assert unbroken.pruner.state_dict()["steps"] == stop
    for part, state in zip(resumed, through_a_file([part.state_dict() for part in unbroken])):
        part.load_state_dict(state)
    assert resumed.pruner.metrics() == unbroken.pruner.metrics()
    at_the_break = copy.deepcopy(resumed.model)
    unbroken.train(batches[stop:])
    resumed.train(batches[stop:])
    assert_same_state(resumed.model, unbroken.model)
    assert kept_weights_moved(resumed.model, at_the_break)


def test_a_rigl_pickled_under_earlier_attribute_names_updates_at_once():
    layer = nn.Linear(6, 6)
    state = RigL(layer, 0.5, end=9, every=1).__getstate__()
    state["_digests"] = state.pop("_gradients")
    pruner = RigL.__new__(RigL)
    pruner.__setstate__(state)
    assert pruner.step(sgd(layer.parameters())) and "_digests" not in vars(pruner)
    pruner._pause()


def _ranks_agree(rank):
    for kind, make in PRUNERS.items():
        for packed_buckets in (True, False):
            model, make_inputs = architectures.build("tied", width=20)
            alone = copy.deepcopy(model)
            pruner, ddp = make(model), DistributedDataParallel(model)
            first, optimizer = masks_of(model), adamw(model.parameters())
            state = st.distributed.register_comm_hook(ddp) if packed_buckets else None
            batches = [[make_inputs() for _ in range(2)] for _ in range(10)]
            for pair in batches:
                sent = state and state.bytes_sent
                step(ddp, optimizer, pair[rank])
                pruner.step(optimizer)
            flat = torch.cat([p.detach().to_dense().flatten() for p in model.parameters()])
            dist.all_gather(gathered := [torch.empty_like(flat) for _ in range(2)], flat)
            assert torch.equal(*gathered) and masks_of(model) != first
            assert not state or state.bytes_sent - sent < 0.4 * flat.nbytes
            if kind != "rigl":  # Its ranks exchange only their own largest gradients.
                pruner, optimizer = make(alone), adamw(alone.parameters())
                for pair in batches:
                    step(alone, optimizer, torch.cat(pair))
                    pruner.step(optimizer)
                assert masks_of(alone) == masks_of(model)


def test_ranks_agree_under_ddp():
    run_ranks(_ranks_agree)


def _on_a_pipeline(rank, folder):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)).double()
    alone, untrained = copy.deepcopy(model), copy.deepcopy(model)
    batches = torch.randn(6, 2, 4, 8, dtype=torch.float64)
    pipe = st.pipeline.Pipeline(model, nn.MSELoss(), split=[2], microbatches=2)
    for make, error, message in [
        (lambda: Gradual(pipe, 0.8, end=4, exclude="head"), ValueError, "'head', which the model lacks"),
        (lambda: pipe.step(*batches[0]) if rank else st.save(pipe, folder / "w"), ValueError, "in the call"),
    ]:
        with pytest.raises(error, match=message):
            make()
    for one, exclude in ((pipe, ["3", model[3]]), (alone, "3")):  # The last stage prunes nothing.
        pruner, optimizer = Gradual(one, 0.8, end=4, every=2, exclude=exclude), adamw(one.parameters())
        for inputs, targets in batches:
            optimizer.zero_grad()
            pipe.step(inputs, targets) if one is pipe else nn.MSELoss()(one(inputs), targets).backward()
            optimizer.step()
            pruner.step(optimizer)
    for name, parameter in pipe.named_parameters():
        assert type(parameter) is type(alone.get_parameter(name))
        torch.testing.assert_close(parameter.to_dense(), alone.get_parameter(name).to_dense())
    assert kept_weights_moved(alone, untrained)
    pipe.close()


def test_gradual_on_a_pipeline_equals_one_process(tmp_path):
    run_ranks(_on_a_pipeline, tmp_path)


def test_a_dense_average_follows_rigl_and_a_packed_one_is_warned_of():
    layer = nn.Linear(12, 12, dtype=torch.float64)
    pruner, optimizer = RigL(layer, 0.7, end=9, every=1), sgd(layer.parameters())
    dense, packed = st.densify(AveragedModel(layer)), AveragedModel(layer)
    history = []
    for _ in range(4):
        step(layer, optimizer, torch.randn(4, 12, dtype=torch.float64))
        pruner.step(optimizer)
        dense.update_parameters(layer)
        history.append(layer.weight.detach().to_dense())
    torch.testing.assert_close(dense.module.weight, torch.stack(history).mean(0))
    with pytest.warns(st.SparsityWarning, match="an average .* is now wrong"):
        packed.update_parameters(layer)


def test_wrong_uses_are_named_and_change_nothing():
    layer = nn.Linear(4, 4)
    for make, message in [
        (lambda: Gradual(layer, 90, end=5), "from 0 to 1"),
        (lambda: Gradual(layer, 0.9, end=5, start=6), "end must be"),
        (lambda: Gradual(layer, 0.5, end=5, initial=0.6), "above the final"),
        (lambda: Gradual(layer, 0.9, end=0.75 * 100), "not 75.0. That is a float: write 75, or put round"),
        (lambda: RigL(layer, end=500), "pass a sparsity"),
        (lambda: RigL(layer, 0.9, end=50), "an update every 100 steps"),
        (lambda: RigL(layer, 0.9, end=500, regrow="set"), "regrow must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
    assert type(layer.weight) is nn.Parameter
    pruner = Gradual(layer, 0.5, end=1)
    with pytest.raises(TypeError, match="pass the optimizer"):
        pruner.step()
    with pytest.raises(TypeError, match="several arguments"):
        pruner.step([sgd(layer.parameters())])
    with pytest.raises(ValueError, match="trains no parameter"):
        pruner.step(sgd(nn.Linear(4, 4).parameters()))
    with pytest.raises(ValueError, match="format 3"):
        pruner.load_state_dict({"version": 3, "steps": 3})
    layer.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        pruner.step(sgd(layer.parameters()))
    assert pruner.steps == 0 and layer.weight.nnz == 16


def test_a_checkpoint_of_another_schedule_is_refused():
    def layer():
        return nn.Linear(8, 8)

    stored = through_a_file(Gradual(layer(), 0.9, end=20).state_dict() | {"steps": 7})
    for other, message in [
        (Gradual(layer(), 0.5, end=20), "its sparsity is 0.9, and this pruner's is 0.5"),
        (Gradual(layer(), 0.9, end=40, every=2), "its end is 20"),
        (RigL(layer(), 0.9, end=20, every=2), "its method is 'Gradual'"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(stored)
        assert other.steps == 0
    (pruner := Gradual(layer(), 0.5, end=20)).load_state_dict({"version": 1, "steps": 7})
    assert pruner.steps == 7


@pytest.mark.parametrize(("end", "updates"), [(16, 16), (200, 10), (3000, 30)])
def test_a_short_schedule_is_gradual_by_default(end, updates):
    layer = nn.Linear(40, 40)
    pruner, optimizer = Gradual(layer, 0.9, end=end), sgd(layer.parameters())
    sparsities = [pruner.metrics()["sparsity"] for _ in range(end) if pruner.step(optimizer)]
    assert len(sparsities) == updates and sparsities[0] < 0.25 and sparsities[-1] == 0.9


@pytest.mark.parametrize("kind", PRUNERS)
def test_the_metrics_describe_the_masks(kind):
    model = nn.Sequential(nn.Linear(20, 30), nn.Linear(30, 10))
    pruner, optimizer = PRUNERS[kind](model), adamw(model.parameters())
    for _ in range(4):
        old = torch.cat([layer.weight.mask().flatten() for layer in model])
        step(model, optimizer, torch.randn(4, 20))
        if pruner.step(optimizer):
            new = torch.cat([layer.weight.mask().flatten() for layer in model])
            expected = {
                f"sparsity/{n}.weight": 1 - model[n].weight.mask().double().mean().item() for n in (0, 1)
            }
            expected |= {
                "sparsity": 1 - new.double().mean().item(),
                "mask_change": int((old & ~new).sum()) / int(old.sum()),
            }
    assert pruner.metrics() == pytest.approx(expected) and expected["mask_change"] > 0


@pytest.mark.parametrize("kind", ["gradual", "rigl", "early bird"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_embeddings_and_the_head_stay_dense_unless_they_are_included(name, kind):
    def packed(**options):
        model = language_model(name)
        {"gradual": Gradual, "rigl": RigL, "early bird": st.pruning.EarlyBird}[kind](
            model, 0.8, every=2, **options, **{} if kind == "early bird" else {"end": 9}
        )
        return set(masks_of(model)), {key for key, p in model.named_parameters() if p.dim() == 2}

    default, matrices = packed()
    assert default == {key for key in matrices if ".h." in key or ".layers." in key}
    assert packed(include="*")[0] == matrices


def test_a_model_that_is_mostly_embeddings_is_warned_of_and_one_with_nothing_else_is_pruned():
    with pytest.warns(st.SparsityWarning, match="hold 96% of the weights"):
        Gradual(nn.Sequential(nn.Embedding(100, 4), nn.Linear(4, 4)), 0.5, end=1)
    Gradual(table := nn.Embedding(100, 4), 0.5, end=1).step(sgd(table.parameters()))
    assert table.weight.nnz == 200
