"""`OnValues`, against the dense masked model, and against 8-bit optimizers on hand-made flat vectors."""

import copy
import importlib
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sparsetensor as st
from sparsetensor.model import quantized_state
from sparsetensor.optim import OnValues
from tests.processes import ROOT, run_ranks
from tests.recording_cuda import recording_cuda
from tests.reference import (
    DEVICE,
    assert_equal,
    assert_matches,
    assert_same_state,
    assert_state_packed,
    masks_of,
    random_mask,
    step,
    through_a_file,
    twins,
)

pytestmark = pytest.mark.filterwarnings("error::sparsetensor.SparsityWarning")
EIGHT_BITS = ["bitsandbytes.optim", "torchao.optim"]


def eight_bit_adamw(library):
    os.environ["HF_HUB_OFFLINE"] = "1"  # On import, bitsandbytes would ask the hub for a kernel.
    try:
        return pytest.importorskip(library).AdamW8bit
    finally:
        del os.environ["HF_HUB_OFFLINE"]


@pytest.fixture(autouse=True)
def torchao_is_not_compiled(request):
    """It compiles its step for each length. One test lets it."""
    with torch.compiler.set_stance("default" if "compiled" in request.node.name else "force_eager"):
        yield


def mlp(dtype=torch.float64, width=12):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width)).to(
        DEVICE, dtype
    )


def wide(dtype=torch.bfloat16):
    """Its weights keep enough values for 8-bit state, and no whole number of blocks."""
    return twins(mlp(dtype, width=128))[0]


def batch(model, number):
    weight = model[0].weight
    return torch.randn(8, weight.shape[1], generator=torch.Generator().manual_seed(number)).to(
        weight.device, weight.dtype
    )


def groups(model):
    return [
        {"params": model[0].parameters(), "lr": 0.003},
        {"params": model[2].parameters(), "weight_decay": 0.1},
    ]


def clip(parameters):
    nn.utils.clip_grad_norm_(parameters, 0.05)


@pytest.mark.equivalence
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.AdamW, {"eps": 1e-3, "amsgrad": True}),
        (torch.optim.AdamW, {"eps": 1e-3, "fused": True}),
        (torch.optim.Adam, {"eps": 0, "foreach": True}),
        (torch.optim.NAdam, {"eps": 1e-3}),
        (torch.optim.Adagrad, {"initial_accumulator_value": 0.1}),
        (torch.optim.RMSprop, {"eps": 1e-3, "centered": True}),
    ],
)
def test_groups_a_scheduler_and_clipping_equal_the_reference(kind, options):
    model, reference = twins(mlp())
    ours = OnValues(groups(model), kind, lr=0.01, **options)
    theirs = reference.optimizer(lambda _: kind(groups(reference.model), lr=0.01, **options))
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, 5) for each in (ours, theirs)]
    for number in range(4):
        step(model, ours, batch(model, number), clip)
        step(reference.model, theirs, batch(model, number), clip)
        for scheduler in schedulers:
            scheduler.step()
        assert_matches(model, reference, ulps=4096)
    assert assert_state_packed(ours) == 2


@pytest.mark.parametrize("library", EIGHT_BITS)
def test_8_bit_steps_equal_the_optimizers_own_on_the_kept_values(library):
    kind, model = eight_bit_adamw(library), wide(torch.float32)

    def flat(tensor):
        if not isinstance(tensor, st.SparseTensor):
            return [tensor.detach().clone()]
        values = torch.cat([tensor.detach().values(), tensor.new_zeros(1)])
        return (
            [part.clone() for part in values.split(len(values) // 256 * 256)] if "ao" in library else [values]
        )

    start, copies = copy.deepcopy(model), {p: list(map(nn.Parameter, flat(p))) for p in model.parameters()}
    ours, theirs = (
        OnValues(model.parameters(), kind, lr=0.01),
        kind([part for parts in copies.values() for part in parts], lr=0.01),
    )
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (ours, theirs)]
    for number in range(3):
        step(model, ours, batch(model, number))
        for parameter, parts in copies.items():
            for part, grad in zip(parts, flat(parameter.grad), strict=True):
                part.grad = grad
        for each in (theirs, *schedulers):
            each.step()
    for parameter, parts in copies.items():
        ends = slice(
            -1 if isinstance(parameter, st.SparseTensor) else None
        )  # We keep the background at zero.
        assert_equal(torch.cat(flat(parameter))[ends], torch.cat(parts)[ends])
    assert masks_of(model) == masks_of(start) and not torch.equal(model[0].weight, start[0].weight)
    with_state, without = (st.summary(model, each).rows[0] for each in (ours, None))
    assert 2 < (with_state.packed_bytes - without.packed_bytes) / with_state.nnz < 2.4


def test_torchao_compiled_stays_near_float32_adamw():
    model = nn.Sequential(wide(torch.float32)[0].requires_grad_(False))
    model[0].weight.requires_grad_()
    start, other = copy.deepcopy(model), copy.deepcopy(model)
    ours = OnValues([model[0].weight], eight_bit_adamw("torchao.optim"), lr=0.01)
    theirs = torch.optim.AdamW([other[0].weight], lr=0.01)
    for number in range(3):
        step(model, ours, batch(model, number))
        step(other, theirs, batch(model, number))
    assert (model[0].weight - other[0].weight).norm() < 0.05 * (other[0].weight - start[0].weight).norm()
    assert ours.state[model[0].weight]["exp_avg"].codes.dtype == torch.uint8


@pytest.mark.parametrize("library", [*EIGHT_BITS, "torch.optim"])
@pytest.mark.parametrize("way", ["weights first", "optimizer first", "pickle"])
def test_a_resume_is_exact(library, way):
    kind, model = torch.optim.AdamW if library == "torch.optim" else eight_bit_adamw(library), wide()
    optimizer = OnValues(groups(model), kind, lr=0.01)
    step(model, optimizer, batch(model, 0))
    if way == "pickle":
        other, resumed = through_a_file((model, optimizer), weights_only=False)
    else:
        other = st.sparsify(fresh := mlp(torch.bfloat16, 128), st.pruning.magnitude(fresh, 0.3))
        resumed = OnValues(groups(other), kind, lr=0.5)
        loads = [(other, model), (resumed, optimizer)]
        for target, source in loads if way == "weights first" else reversed(loads):
            target.load_state_dict(through_a_file(source.state_dict()))
    for number in (1, 2):
        step(model, optimizer, batch(model, number))
        step(other, resumed, batch(model, number))
    assert_same_state(other, model)


def test_state_passes_to_and_from_torchs_own_optimizer_and_stays_unshared():
    model, _ = twins(mlp())
    other, plain = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), foreach=False)
    step(model, plain, batch(model, 0))
    other.load_state_dict(model.state_dict())
    ours = OnValues(other.parameters(), torch.optim.AdamW)
    for target, source in [(ours, plain), (plain, ours)]:
        target.load_state_dict(source.state_dict() if target is ours else through_a_file(source.state_dict()))
        step(model, plain, batch(model, 1))
        step(other, ours, batch(model, 1))
        assert_same_state(other, model)
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        ours.load_state_dict(ours.state_dict() | {"version": 2})
    with pytest.raises(ValueError, match=r"has shape \(24, 12\), not \(10, 5\)"):
        OnValues(mlp(width=5).parameters(), torch.optim.AdamW).load_state_dict(ours.state_dict())


def test_a_stored_8_bit_state_still_fits_its_mask():
    stored = torch.load(ROOT / "tests" / "fixtures" / "on_values_v1.pt")
    weight = nn.Parameter(stored["weight"])
    optimizer = OnValues([weight], eight_bit_adamw("bitsandbytes.optim"), min_8bit_size=1)
    optimizer.load_state_dict(stored["optimizer"])
    weight.grad = stored["grad"]
    optimizer.step()
    torch.testing.assert_close(weight.to_dense(), stored["next weight"].to_dense(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("library", EIGHT_BITS)
def test_a_grad_scaler_unscales_and_skips(library):
    kind, model = eight_bit_adamw(library), wide(torch.float32)
    other, scaler = copy.deepcopy(model), torch.amp.GradScaler(DEVICE.type, init_scale=1024)
    scaled, plain = (OnValues(each.parameters(), kind, lr=0.01) for each in (model, other))
    for number, factor in enumerate([1, torch.inf, 1]):
        scaled.zero_grad()
        scaler.scale((model(batch(model, number)) - 0.5).square().mean() * factor).backward()
        scaler.step(scaled)
        scaler.update()
        if factor == 1:
            step(other, plain, batch(model, number))
    assert_same_state(model, other)


@pytest.mark.parametrize("pruner", ["Gradual", "RigL"])
def test_floating_point_state_follows_a_pruner(pruner):
    runs = []
    for make in (torch.optim.AdamW, lambda parameters: OnValues(parameters, torch.optim.AdamW)):
        model = twins(mlp())[0] if pruner == "RigL" else mlp()
        arguments = {"sparsity": 0.7} if pruner == "Gradual" else {}
        schedule, optimizer = (
            getattr(st.pruning, pruner)(model, end=6, every=2, **arguments),
            make(model.parameters()),
        )
        first = masks_of(model)
        for number in range(8):
            step(model, optimizer, batch(model, number))
            schedule.step(optimizer)
        assert masks_of(model) != first
        runs.append(model)
    assert masks_of(runs[0]) == masks_of(runs[1])
    torch.testing.assert_close(*(model[0].weight.to_dense() for model in runs), rtol=0, atol=1e-12)


def moments(optimizer, parameter):
    """Return dense copies of the parameter's two moments. The optimizer's own state is not touched."""
    state = dict(optimizer.state[parameter])
    with quantized_state.as_floats(parameter, [state]):
        keys = ("state1", "state2") if "state1" in state else ("exp_avg", "exp_avg_sq")
        return [state[key].to_dense().float().clone() for key in keys]


def state_bytes_per_value(model, optimizer):
    with_state, without = (st.summary(model, each).rows[0] for each in (optimizer, None))
    return (with_state.packed_bytes - without.packed_bytes) / with_state.nnz


@pytest.mark.parametrize("library", EIGHT_BITS)
@pytest.mark.parametrize("starts_packed", [True, False])
def test_quantized_state_follows_a_new_mask_as_ordinary_state_does(library, starts_packed):
    model = wide(torch.float32) if starts_packed else mlp(torch.float32, 128)
    other = copy.deepcopy(model)
    ours = OnValues(model.parameters(), eight_bit_adamw(library))
    theirs = torch.optim.AdamW(other.parameters())
    masks = [st.pruning.magnitude(model, 0.7, budget="uniform"), random_mask(model, 0.5), None]
    for number, mask in enumerate([*masks, random_mask(model, 0.05)]):
        for each, optimizer in [(model, ours), (other, theirs)]:
            step(each, optimizer, batch(model, number))
            st.densify(each, optimizer) if mask is None else st.sparsify(each, mask, optimizer=optimizer)
        for found, right in zip(moments(ours, model[0].weight), moments(theirs, other[0].weight)):
            assert (found - right).norm() < 0.05 * right.norm()
        # Both libraries leave the state of a tensor as small as the last one unquantized.
        assert state_bytes_per_value(model, ours) == pytest.approx(2.2 if number < 3 else 8, abs=0.25)
    step(model, ours, batch(model, 9))


@pytest.mark.parametrize("library", EIGHT_BITS)
@pytest.mark.parametrize("pruner", ["Gradual", "RigL"])
def test_a_pruner_with_8_bit_state_learns_as_with_float32_state(library, pruner):
    losses = []
    for kind in (torch.optim.AdamW, eight_bit_adamw(library)):
        model = mlp(torch.float32, 128)
        schedule = getattr(st.pruning, pruner)(model, 0.7, end=12, every=3, budget="uniform")
        optimizer = OnValues(model.parameters(), kind)
        for number in range(16):
            step(model, optimizer, batch(model, number))
            schedule.step(optimizer)
        losses.append((model(batch(model, 99)) - 0.5).square().mean().item())
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert state_bytes_per_value(model, optimizer) < 2.5 and schedule.metrics()["mask_change"] > 0


@pytest.mark.parametrize("library", EIGHT_BITS)
def test_quantized_state_refuses_a_mask_that_has_changed_without_it(library):
    model = wide()
    optimizer = OnValues(model.parameters(), eight_bit_adamw(library))
    step(model, optimizer, batch(model, 0))
    before = copy.deepcopy(st.sparsify(model, st.pruning.magnitude(model, 0.8)))
    with pytest.raises(st.MaskError, match="made under another mask"):
        step(model, optimizer, batch(model, 1))
    with pytest.raises(st.MaskError, match="made under another mask"):
        st.densify(model, optimizer)
    assert_same_state(model, before)


@pytest.mark.equivalence
def test_gradients_are_freed_and_frozen_weights_and_added_groups_work():
    model, reference = twins(mlp())
    ours = OnValues(model[0].parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    theirs = reference.optimizer(
        lambda _: torch.optim.SGD(reference.model[0].parameters(), lr=0.1, momentum=0.9)
    )
    for each, optimizer in [(model, ours), (reference.model, theirs)]:
        step(each, optimizer, batch(model, 0))
        each.zero_grad()
        optimizer.add_param_group({"params": each[2].parameters(), "lr": 0.2})
        each[0].weight.requires_grad_(False)
        optimizer.step(lambda each=each: each(batch(model, 1)).square().mean().backward())
    assert_matches(model, reference)
    memory = weakref.ref(model[2].weight.grad._packed.values.untyped_storage())
    ours.zero_grad()
    assert memory() is None


def _trains_under_ddp(rank):
    kind = eight_bit_adamw("bitsandbytes.optim")
    ddp = nn.parallel.DistributedDataParallel(wide(torch.bfloat16))
    st.distributed.register_comm_hook(ddp)
    optimizer = OnValues(ddp.parameters(), kind, lr=1e-4)
    torch.manual_seed(rank)  # The ranks round alike, whatever their random numbers.
    for number in range(3):
        step(ddp, optimizer, batch(ddp.module, 2 * number + rank))
    dist.all_gather_object(copies := [None, None], ddp.module.cpu())
    assert_same_state(*copies)
    assert not torch.equal(copies[0][0].weight, wide()[0].weight.cpu())

    model = wide(torch.float32)
    alone, ddp = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model)
    st.distributed.register_comm_hook(ddp)
    ours, theirs = (OnValues(each.parameters(), kind, lr=0.01) for each in (ddp, alone))
    for number in range(3):
        step(ddp, ours, batch(model, 2 * number + rank))
        theirs.zero_grad()
        for other in range(dist.get_world_size()):
            ((alone(batch(model, 2 * number + other)) - 0.5).square().mean() / 2).backward()
        theirs.step()
    assert_same_state(model, alone)


def test_ddp_equals_one_process():
    run_ranks(_trains_under_ddp)


@pytest.mark.parametrize(
    "name",
    [
        "torch.optim.Adafactor",
        "torch.optim.Muon",
        "torch.optim.LBFGS",
        "timm.optim.AdamP",
        "timm.optim.SGDP",
        "timm.optim.kron.Kron",
    ],
)
def test_an_optimizer_that_needs_the_shape_is_refused(name):
    module, _, kind = name.rpartition(".")
    with pytest.raises(ValueError, match=f"{kind} does not treat a matrix as a flat list"):
        OnValues(twins(mlp())[0].parameters(), getattr(importlib.import_module(module), kind), lr=0.1)


def test_the_trial_finds_an_unknown_optimizer_that_needs_the_shape_and_draws_no_random_number():
    class Centred(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                for parameter in group["params"] if group.get("centre") else ():
                    parameter.grad -= parameter.grad.mean(-1, keepdim=True)
            super().step()

    model = twins(mlp())[0]
    before = torch.get_rng_state()
    optimizer = OnValues(model[0].parameters(), Centred, lr=0)
    with pytest.raises(ValueError, match="Centred does not treat"):
        optimizer.add_param_group({"params": model[2].parameters(), "centre": True})
    assert len(optimizer.param_groups) == 1 and torch.equal(torch.get_rng_state(), before)
    with pytest.raises(TypeError, match="takes an optimizer's class"):
        OnValues(model.parameters(), torch.optim.SGD(model.parameters()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it records what a GPU would do")
def test_state_on_another_device_stays_as_it_is_and_refuses_a_new_mask():
    class Paged(torch.optim.SGD):
        """Like bitsandbytes' paged optimizers, it keeps float32 state that says it is on the CPU."""

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter].setdefault("paged", torch.zeros(parameter.shape, device="cpu"))

    with recording_cuda():
        model = twins(mlp())[0].to("cuda:0")
        step(model, optimizer := OnValues(model.parameters(), Paged), batch(model, 0))
        assert type(optimizer.state[model[0].weight]["paged"]) is torch.Tensor
        with pytest.raises(st.MaskError, match="paged or in an unknown format"):
            st.sparsify(model, {"0.weight": torch.eye(24, 12)}, optimizer=optimizer)


def test_an_optimizer_that_factors_only_larger_matrices_than_the_trials_is_refused():
    kind = pytest.importorskip("timm.optim").AdafactorBigVision
    with pytest.raises(ValueError, match="does not treat a matrix as a flat list"):
        OnValues(twins(mlp())[0].parameters(), kind, min_dim_size_to_factor=512, clipping_threshold=None)


def test_a_subclass_may_have_a_constructor_of_its_own():
    class FixedAdamW(st.optim.OnValues):
        def __init__(self, params):
            super().__init__(params, torch.optim.AdamW, lr=0.5)

    assert FixedAdamW(nn.Linear(2, 2).parameters()).param_groups[0]["lr"] == 0.5
