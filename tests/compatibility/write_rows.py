"""Assigning `.data`, and writes that do not fit the mask."""

from functools import partial

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tests.reference import assert_equal, assert_matches, sgd

from .row import DENSIFY_FIRST, Row, Verdict, inputs


def from_vector(model, reference, row):
    vector = nn.utils.parameters_to_vector(reference.model.parameters()).detach() * 2
    with row.attempt(model):
        nn.utils.vector_to_parameters(vector, model.parameters())
    assert_equal(nn.utils.parameters_to_vector(model.parameters()), vector)


def move_into_dense_memory(model, reference, row):
    weight = model[0].weight
    with row.attempt(model), torch.no_grad():
        weight.set_(weight.to_dense())
    with row.attempt(model):
        weight.grad = torch.zeros(300, dtype=weight.dtype)[:256].view_as(weight)


def gradients_from_a_vector(model, reference, row):
    """This is how gradients are all-reduced by hand. A step whose gradients are all zero is no exception."""
    for scale in (1, 0):
        for one in (model, reference.model):
            gradients = torch.autograd.grad(one(inputs()).sum() * scale, list(one.parameters()))
            parts = torch.cat([grad.flatten() for grad in gradients]).split([g.numel() for g in gradients])
            one.zero_grad()
            for parameter, part in zip(one.parameters(), parts):
                parameter.grad = part.view_as(parameter)
        assert_matches(model, reference)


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
    Row("torch", "`set_`, or a new flat buffer as `.grad`", move_into_dense_memory, *DENSIFY_FIRST),
    Row("torch", "assigning gradients from a joined vector", gradients_from_a_vector),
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
