"""`OnValues` with 16-bit weights: updates below a rounding step count, as they do in float32."""

import copy
import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as hs
from torch import nn

import sparsetensor as st
from sparsetensor.optim import OnValues, on_values, rounding
from tests.optim.test_on_values import batch, eight_bit_adamw, mlp, state_bytes_per_value, wide
from tests.processes import peak_increase, run_ranks
from tests.reference import DEVICE, assert_equal, assert_same_state, step, through_a_file, twins

DTYPES = [torch.bfloat16, torch.float16]


def optimizer_class(name):
    library, _, kind = name.rpartition(".")
    if kind == "AdamW8bit":
        return eight_bit_adamw(library)
    return getattr(importlib.import_module(library), kind)


@pytest.fixture(autouse=True)
def small_buckets_and_no_compilation(monkeypatch):
    monkeypatch.setattr(on_values, "_BUCKET_SIZE", 1000)
    with torch.compiler.set_stance("force_eager"):
        yield


def rounded(values, dtype, step):
    target = torch.empty_like(values, dtype=dtype)
    return rounding.round_into(target, values.clone(), rounding._thresholds(step, values.device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_16_bit_value_stays_as_it_is(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(dtype)
    for number in (0, 1, 12345):
        assert_equal(rounded(values.float(), dtype, number), values)
    nans = torch.tensor([-1, 2**31 - 1] * 5000, dtype=torch.int32, device=DEVICE).view(torch.float32)
    assert rounded(nans, dtype, 1).isnan().all()


@given(
    hs.sampled_from(DTYPES),
    hs.floats(2**-14, 2**15, width=32),
    hs.sampled_from([1, -1]),
    hs.integers(0, 10**7),
)
def test_a_value_goes_to_a_neighbour_and_is_right_on_average(dtype, size, sign, number):
    value = sign * size
    results = rounded(torch.full((5000,), value, device=DEVICE), dtype, number).double()
    gap = torch.finfo(dtype).eps * 2 ** torch.tensor(size, dtype=torch.float64).log2().floor().item()
    assert (results - value).abs().max() < gap and abs(results.mean() - value) < 0.005 * gap


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("torch.optim.AdamW", torch.bfloat16, {"lr": 1e-5}),
        ("torch.optim.AdamW", torch.float16, {"lr": 1e-6, "fused": True}),
        ("torch.optim.SGD", torch.bfloat16, {"lr": 1e-3}),
        ("torch.optim.SGD", torch.float16, {"lr": 1e-4, "momentum": 0.9}),
        ("torch.optim.Adagrad", torch.bfloat16, {"lr": 4e-5}),
        ("timm.optim.Lamb", torch.bfloat16, {"lr": 3e-4, "max_grad_norm": 0.01}),
        ("timm.optim.Lamb", torch.bfloat16, {"lr": 3e-4, "max_grad_norm": None}),
        ("timm.optim.MADGRAD", torch.bfloat16, {"lr": 1e-4}),
        ("bitsandbytes.optim.AdamW8bit", torch.bfloat16, {"lr": 1e-5}),
        ("torchao.optim.AdamW8bit", torch.bfloat16, {"lr": 1e-5}),
    ],
)
def test_small_updates_add_up_as_in_float32(name, dtype, options):
    kind, model = optimizer_class(name), wide(dtype)
    start, exact = copy.deepcopy(model).float(), copy.deepcopy(model).float()
    for each in (model, exact):
        optimizer = OnValues(each.parameters(), kind, **options)
        for _ in range(40):
            step(each, optimizer, batch(each, 0))
        assert optimizer.param_groups[0].get("step", 40) == 40
    # Rounding to the nearest would keep almost nothing of what the larger weights gain.
    for ours, theirs, first in zip(model[2].parameters(), exact[2].parameters(), start[2].parameters()):
        large = first.to_dense().abs() > 2**-5
        found, right = ((one.float() - first).to_dense()[large] for one in (ours, theirs))
        assert (found @ right / (right @ right)).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("name", "nbytes"),
    [("torch.optim.AdamW", 4), ("bitsandbytes.optim.AdamW8bit", 2), ("bitsandbytes.optim.AdamW32bit", 8)],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_state_is_as_large_as_the_optimizer_itself_makes_it(name, nbytes, dtype):
    eight_bit_adamw("bitsandbytes.optim")
    model = wide(dtype)
    optimizer = OnValues(model.parameters(), optimizer_class(name))
    for number in range(2):
        step(model, optimizer, batch(model, number))
    assert state_bytes_per_value(model, optimizer) == pytest.approx(nbytes, abs=0.25)
    assert all(p.dtype is p.grad.dtype is dtype and p.isfinite().all() for p in model.parameters())


def test_a_resume_is_exact_for_an_optimizer_that_counts_no_steps():
    model = wide()
    optimizer = OnValues(model.parameters(), torch.optim.SGD, lr=0.01)
    step(model, optimizer, batch(model, 0))
    other = copy.deepcopy(model)
    resumed = OnValues(other.parameters(), torch.optim.SGD)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    before = torch.get_rng_state()
    for each in [(model, optimizer), (other, resumed)]:
        step(*each, batch(model, 1))
    assert_same_state(model, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_bfloat16_state_of_a_plain_optimizer_loads():
    model = wide()
    plain = torch.optim.AdamW(model.parameters(), lr=0.01)
    step(model, plain, batch(model, 0))
    other = copy.deepcopy(model)
    ours = OnValues(other.parameters(), torch.optim.AdamW)
    ours.load_state_dict(plain.state_dict())
    start = model[0].weight.detach().float()
    for each in [(model, plain), (other, ours)]:
        step(*each, batch(model, 1))
    found, right = (each[0].weight.float() - start for each in (other, model))
    assert (found - right).norm() < 0.05 * right.norm()


def test_channels_last_scalar_frozen_and_sparse_gradient_parameters():
    modules = [nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), nn.Embedding(9, 4, sparse=True)]
    model = nn.ModuleList([twins(copy.deepcopy(modules[0]))[0], *modules]).to(DEVICE, torch.bfloat16)
    model.gain = nn.Parameter(torch.ones((), dtype=torch.bfloat16, device=DEVICE))
    model[1].bias.requires_grad_(False)
    exact = copy.deepcopy(model).float()
    for each in (model, exact):
        images = torch.ones(1, 3, 3, 3, dtype=each.gain.dtype, device=DEVICE).cumsum(1)
        outputs = each[0](images), each[1](images), each[2](torch.tensor([1], device=DEVICE)), each.gain
        sum(output.sum() for output in outputs).backward()
        OnValues(each.parameters(), torch.optim.SGD, lr=0.3).step()
    for ours, theirs in zip(model.parameters(), exact.parameters()):
        torch.testing.assert_close(ours.to_dense().float(), theirs.to_dense(), rtol=2**-7, atol=0)


def _holds_no_float32_model(rank):
    model = nn.Sequential(*(mlp(torch.bfloat16, 512) for _ in range(24))).cpu()
    st.sparsify(model, st.pruning.magnitude(model, 0.5, budget="uniform"))
    optimizer = OnValues(model.parameters(), torch.optim.SGD)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    float32_bytes = 4 * sum(parameter.numel() for parameter in model.parameters()) / 2
    assert peak_increase(optimizer.step) < 0.4 * float32_bytes


def test_a_step_holds_no_float32_copy_of_the_model():
    run_ranks(_holds_no_float32_model, world=1)
