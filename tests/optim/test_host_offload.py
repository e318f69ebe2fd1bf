"""HostOffload trains as the optimizer that it wraps does, with its state on the host."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.profiler import profile

import sparsetensor as st
from examples.byte_gpt import GPT
from sparsetensor.optim import HostOffload
from tests import architectures
from tests.processes import ROOT
from tests.recording_cuda import recording_cuda
from tests.reference import (
    DEVICE,
    assert_close,
    assert_equal,
    assert_matches,
    assert_same_state,
    random_mask,
    step,
    through_a_file,
    train_both,
    twins,
)

OPTIMIZERS = [
    *((name, {}) for name in ("Adadelta", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "SGD")),
    ("Adagrad", {"initial_accumulator_value": 0.1, "eps": 1e-3}),
    ("AdamW", {"amsgrad": True, "foreach": True}),
    ("AdamW", {"fused": True}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "eps": 1e-3}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
]


@pytest.mark.equivalence
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
@pytest.mark.parametrize("bucket_size", [7, 1000])
def test_every_elementwise_optimizer_matches_with_groups_a_scheduler_and_clipping(name, options, bucket_size):
    model, make_inputs = architectures.build("conv")
    model.register_parameter("gain", nn.Parameter(torch.ones((), dtype=torch.float64, device=DEVICE)))
    model.register_forward_hook(lambda module, _, output: output * module.gain)
    model, reference = twins(model.to(memory_format=torch.channels_last))
    kind = getattr(torch.optim, name)

    def groups(parameters):
        first, *rest = parameters
        return [{"params": rest}, {"params": [first], "lr": 0.003}]

    ours = HostOffload(groups(model.parameters()), kind, bucket_size=bucket_size, lr=0.01, **options)
    theirs = reference.optimizer(lambda parameters: kind(groups(parameters), lr=0.01, **options))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.5) for one in (ours, theirs)]
    for _ in range(3):
        inputs = make_inputs()
        for one, optimizer, scheduler in zip((model, reference.model), (ours, theirs), schedulers):
            step(one, optimizer, inputs, lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1))
            scheduler.step()
        assert_matches(model, reference, ulps=4096)


def offloaded(model, **options):
    return HostOffload(model.parameters(), torch.optim.AdamW, bucket_size=10, lr=1e-4, **options)


def bf16_model():
    model, make_inputs = architectures.build("linear", dtype=torch.bfloat16)
    return twins(model)[0], make_inputs


@pytest.mark.equivalence
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, None), (torch.float16, 256.0)])
def test_16_bit_weights_follow_float32_masters(dtype, scale):
    model, make_inputs = architectures.build("linear", dtype=dtype)
    model, reference = twins(model)
    reference.model.float()
    ours, theirs = (
        offloaded(model, max_grad_norm=0.05),
        reference.optimizer(lambda ps: torch.optim.AdamW(ps, 1e-4)),
    )
    scaler = torch.amp.GradScaler(DEVICE.type, scale or 1, enabled=scale is not None)
    for _ in range(30):
        ours.zero_grad()
        scaler.scale((model(make_inputs()).float() - 1).square().mean()).backward()
        for parameter, twin in zip(model.parameters(), reference.model.parameters()):
            twin.grad = parameter.grad.to_dense().float() / (scale or 1)
        assert nn.utils.clip_grad_norm_(reference.model.parameters(), 0.05) > 0.05
        scaler.step(ours), scaler.update(), theirs.step()
    for parameter, twin in zip(model.parameters(), reference.model.parameters()):
        assert_close(ours.state[parameter]["master"], twin.cpu(), ulps=4)
        assert_close(ours.state[parameter]["exp_avg"], theirs.state[twin]["exp_avg"].cpu(), ulps=16)
        assert_equal(parameter, ours.state[parameter]["master"].to(parameter.device, dtype))


@pytest.mark.parametrize("flaw", [torch.inf, torch.nan])
def test_an_overflow_in_the_last_bucket_skips_the_whole_step(flaw):
    model, make_inputs = bf16_model()
    step(model, optimizer := offloaded(model), make_inputs())
    before, state = copy.deepcopy(model), copy.deepcopy(optimizer.state_dict())
    last = model[2].weight
    last.grad.view(-1)[last.indices()[-1]] = flaw
    optimizer.step()
    assert_same_state(model, before)
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)
    assert optimizer.skipped_steps == 1


@pytest.mark.equivalence
def test_a_resumed_run_equals_an_unbroken_one_whatever_the_bucket_size():
    (model, make_inputs), (resumed, _) = bf16_model(), bf16_model()
    optimizer, other = offloaded(model), HostOffload(resumed.parameters(), torch.optim.AdamW, lr=5)
    for _ in range(2):
        step(model, optimizer, make_inputs())
    weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
    other.load_state_dict(state), resumed.load_state_dict(weights)
    copied = copy.deepcopy((model, optimizer))
    for inputs in (make_inputs(), make_inputs()):
        for run in ((model, optimizer), (resumed, other), copied):
            step(*run, inputs)
    master, stored_master = optimizer.state[model[0].weight]["master"], state["state"][0]["master"]
    assert (master - stored_master).abs().max() > 0.5 * optimizer.param_groups[0]["lr"]
    for one, its in ((resumed, other), copied):
        assert_same_state(one, model)
        torch.testing.assert_close(
            its.state_dict()["state"], optimizer.state_dict()["state"], rtol=1e-6, atol=0
        )
    assert {v.dtype for v in other.state[resumed[0].weight].values()} == {torch.float32}
    assert other.state[resumed[0].weight]["exp_avg"].nnz == resumed[0].weight.nnz


@pytest.mark.equivalence
def test_it_takes_over_a_plain_optimizers_state_and_follows_masks_and_writes():
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    plain, theirs = train_both(model, reference, make_inputs, torch.optim.AdamW, ulps=4096)
    ours = offloaded(model)
    ours.load_state_dict(plain.state_dict())
    for number in range(3):
        keep = model[0].weight.mask() & (torch.rand(7, 6, device=DEVICE) < 0.8)
        st.sparsify(model, {"0.weight": keep}, optimizer=ours if number else None)
        reference.masks[reference.model[0].weight] = keep
        reference.mask_weights()
        inputs = make_inputs()
        for one, optimizer in ((model, ours), (reference.model, theirs)):
            one[2].weight.data.mul_(2)
            step(one, optimizer, inputs)
        assert_matches(model, reference, ulps=4096)


def test_a_state_of_format_1_opens():
    layer = st.sparsify(nn.Linear(2, 2, bias=False, dtype=torch.bfloat16), {"weight": torch.eye(2)})
    optimizer = HostOffload(layer.parameters(), torch.optim.SGD)
    optimizer.load_state_dict(torch.load(ROOT / "tests" / "fixtures" / "host_offload_v1.pt"))
    state = optimizer.state[layer.weight]
    assert state["master"].tolist() == [[0.5, 0], [0, 0.5]] and state["momentum_buffer"].nnz == 2
    assert optimizer.param_groups[0]["momentum"] == 0.9


def test_gpt_29m_keeps_at_most_0_6_bytes_a_parameter_on_the_device_and_steps_in_buckets():
    model = GPT().to(DEVICE, torch.bfloat16)
    st.sparsify(model, random_mask(model, 0.1))
    optimizer = HostOffload(model.parameters(), torch.optim.AdamW, bucket_size=2**16)
    step(model, optimizer, torch.randint(256, (1, 9), device=DEVICE))
    summary = st.summary(model)
    assert "gradients" in str(summary) and summary.packed_bytes <= 0.6 * summary.numel
    state = [value for state in optimizer.state.values() for value in state.values() if value.dim()]
    assert all(value.is_cpu and not value.is_pinned() for value in state)
    assert st.summary(model, optimizer).packed_bytes - summary.packed_bytes < 1.7 * summary.numel
    with profile(profile_memory=True) as allocations:
        optimizer.step()
    assert max(event.self_cpu_memory_usage for event in allocations.events()) <= 4 * 2**16


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run on the real GPU")
def test_only_the_values_in_transit_are_pinned_and_a_step_waits_only_for_those_and_the_norm():
    (model, make_inputs), bucket_size = bf16_model(), 16
    on_cpu, batches = copy.deepcopy(model), [make_inputs() for _ in range(2)]
    make = partial(HostOffload, optimizer=torch.optim.AdamW, bucket_size=bucket_size, lr=0.1)
    optimizer = make(on_cpu.parameters())
    with st.backend("torch"):
        for inputs in batches:
            step(on_cpu, optimizer, inputs)
    full_buckets, rest = divmod(st.summary(model).nnz, bucket_size)
    assert full_buckets > 1 and rest
    with recording_cuda() as cuda:
        optimizer = make(model.to("cuda:1").parameters())
        for inputs in batches:
            step(model, optimizer, inputs.to("cuda:1"), clip=lambda _: cuda.calls.clear())
            pinned = [call.nbytes // 2 for call in cuda.named("pin")]
            assert max(pinned) <= bucket_size and sum(pinned) == 2 * st.summary(model).nnz
        assert len(cuda.named("Stream.synchronize")) == 1 and not cuda.races
        assert [call.stream.device.index for call in cuda.named("Event.synchronize")] == [1] * (
            full_buckets + 1
        )
        assert_same_state(model.cpu(), on_cpu)


def test_bad_arguments():
    parameters = list(nn.Linear(2, 2).parameters())
    with pytest.raises(TypeError, match="optimizer's class"):
        HostOffload(parameters, torch.optim.SGD(parameters))
    with pytest.raises(TypeError, match="whole plain or packed"):
        HostOffload([torch.ones(4, 4)[:, :2]], torch.optim.SGD)
    for kind, options, message in [
        (torch.optim.Adafactor, {}, "not elementwise"),
        (torch.optim.SGD, {"bucket_size": 0}, "bucket_size"),
        (torch.optim.SGD, {"max_grad_norm": -1}, "max_grad_norm"),
        (torch.optim.SGD, {"lr": -1}, "learning rate"),
    ]:
        with pytest.raises(ValueError, match=message):
            HostOffload(parameters, kind, **options)
    optimizer = HostOffload(parameters, torch.optim.SGD)
    with pytest.raises(ValueError, match="upgrade"):
        optimizer.load_state_dict(optimizer.state_dict() | {"version": 2})
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"master": torch.ones(3)}}})


class StateFromConstructor(torch.optim.Optimizer):
    """SGD with momentum, which creates its state only when it is constructed, as Adagrad once did."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["momentum"] = torch.zeros_like(parameter)

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            momentum = self.state[parameter]["momentum"].mul_(0.5).add_(parameter.grad)
            parameter.sub_(momentum, alpha=self.param_groups[0]["lr"])


@pytest.mark.parametrize("wrapper", [st.optim.OnValues, partial(st.optim.HostOffload, bucket_size=3)])
def test_an_optimizer_that_creates_its_state_when_constructed(wrapper):
    layer = st.sparsify(nn.Linear(4, 4, bias=False), {"weight": torch.eye(4)})
    start, optimizer = (
        layer.weight.to_dense().detach(),
        wrapper(layer.parameters(), StateFromConstructor, lr=1.0),
    )
    layer(torch.ones(4)).sum().backward()
    optimizer.step()
    optimizer.step()
    torch.testing.assert_close(layer.weight.to_dense(), start - 2.5 * torch.eye(4))
