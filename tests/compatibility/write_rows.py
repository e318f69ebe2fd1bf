"""Assigning `.data`, and writes that do not fit the mask."""

from functools import partial

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tests.reference import assert_equal, sgd

from .row import DENSIFY_FIRST, Row, Verdict


def from_vector(model, reference, row):
    vector = nn.utils.parameters_to_vector(reference.model.parameters()).detach() * 2
    with row.attempt(model):
        nn.utils.vector_to_parameters(vector, model.parameters())
    assert_equal(nn.utils.parameters_to_vector(model.parameters()), vector)


STEP_HOOKS = [
    torch.optim.Optimizer.register_step_pre_hook,
    torch.optim.Optimizer.register_step_post_hook,
    lambda optimizer, hook: register_optimizer_step_pre_hook(hook),
    lambda optimizer, hook: register_optimizer_step_post_hook(hook),
]


def write_around_a_step(model, reference, row, *, frozen):
    weight = model[0].weight.requires_grad_(not frozen)

    def write(*_):
        weight.data.add_(1)

    for parameters in (model.parameters(), [model[0].bias]):
        optimizer = sgd(parameters)
        with row.attempt(model):
            optimizer.step(write)
        for register in STEP_HOOKS:
            with register(optimizer, write), row.attempt(model):
                optimizer.step()


ROWS = [
    Row("torch", "`vector_to_parameters`", from_vector, Verdict.WARNS, "Use parameter.data.copy_(part)"),
    Row(
        "torch",
        "a lossy write to a frozen weight in a closure or step hook",
        partial(write_around_a_step, frozen=True),
        *DENSIFY_FIRST,
    ),
    Row(
        "torch",
        "a lossy write to a trainable weight in a closure or step hook",
        partial(write_around_a_step, frozen=False),
        Verdict.WARNS,
        "first call sparsetensor.densify",
    ),
]
