"""A model that was packed on the host and then moved. Once it trains, no mask is made or moved again."""

from functools import partial

import pytest
import torch
from torch import nn

import sparsetensor as st
from sparsetensor.model import bare_values
from tests import architectures
from tests.pattern_work import pattern_work
from tests.recording_cuda import recording_cuda
from tests.reference import random_mask

OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    partial(torch.optim.AdamW, foreach=False),
    partial(torch.optim.AdamW, foreach=True),
    torch.optim.RMSprop,
]
WAITS = ("Stream.synchronize", "Event.synchronize", "synchronize")


def packed_on_the_host(name):
    model, make_inputs = architectures.build(name, dtype=torch.float32, device="cpu")
    st.sparsify(model, random_mask(model))
    return model, make_inputs()


def accumulate_and_step(model, optimizer, x):
    for _ in range(2):
        model(x).float().square().mean().backward()
    if not x.is_cuda:  # PyTorch's C++ would take the stand-in's gradients for the host's.
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    nn.utils.clip_grad_value_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def assert_settles(model, optimizer, x):
    accumulate_and_step(model, optimizer, x)
    with pattern_work() as work:
        accumulate_and_step(model, optimizer, x)
    assert not work


@pytest.mark.parametrize("name", architectures.NAMES)
def test_training_on_the_meta_device(name):
    model, x = packed_on_the_host(name)
    with pattern_work() as work:
        model.to("meta")
    assert work["moved"] and work["made"]
    for make in OPTIMIZERS:
        assert_settles(model, make(model.parameters()), x.to("meta"))


@pytest.mark.parametrize("name", ["linear", "conv", "tied", "experts"])
def test_bare_values_on_the_meta_device(name):
    """This is what FSDP2 does to a model on the host: it moves the bare values, which know of no mask."""
    model, x = packed_on_the_host(name)
    for module in model.modules():
        for key, _ in list(module.named_parameters(recurse=False)):
            bare_values.strip(module, key)
    model.to("meta")
    assert_settles(model, torch.optim.AdamW(model.parameters()), x.to("meta"))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["linear", "conv", "attention", "tied", "experts"])
def test_a_step_on_the_stand_in_gpu_never_waits(name, autocast):
    """The meta device has no autocast, and no values from which to find a channels-last mask."""
    model, x = packed_on_the_host(name)
    with recording_cuda() as cuda, torch.autocast("cpu", enabled=autocast):
        model, x = model.cuda(1), x.cuda(1)
        if name == "conv":
            model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        accumulate_and_step(model, optimizer, x)
        cuda.calls.clear()
        with pattern_work() as work:
            accumulate_and_step(model, optimizer, x)
    assert cuda.calls and not work and not cuda.named(*WAITS) and not cuda.races


@pytest.mark.parametrize("name", ["linear", "conv", "attention"])
def test_autocast_and_a_scaler_on_the_host(name):
    model, x = packed_on_the_host(name)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler("cpu", 4.0)
    for _ in range(2):
        with pattern_work() as work:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(x).float().square().mean() + model(x).float().mean()  # It uses the cache.
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert not work
