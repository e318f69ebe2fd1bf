"""Making a parameter from a value: parametrizations, norms and stacks."""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import sparsetensor as st
from tests.reference import (
    Reference,
    assert_close,
    masks_of,
    random_mask,
    sgd,
    step,
    twins,
)

from .row import DENSIFY_FIRST, Row, adopt, inputs, network, train


def load_by_swapping(model, reference, row):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for assign in (False, True):
            other, reference = twins(network())
            model.load_state_dict(other.state_dict(), assign=assign)
            train(model, reference)
            with row.attempt(model):
                parametrizations.orthogonal(model[0])
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2

    def right_inverse(self, weight):
        return weight / 2


class Transposed(nn.Module):
    def forward(self, weight):
        return weight.t()

    def right_inverse(self, weight):
        return weight.t().to_dense().contiguous()


def pointwise_parametrization(model, reference, row):
    for one in (model, reference.model):
        parametrize.register_parametrization(one[0], "weight", Doubled())
    train(model, reference)
    for one in (model, reference.model):
        one.zero_grad()
        parametrize.remove_parametrizations(one[0], "weight")
    train(model, reference)


def parametrize_with(add, model, reference, row):
    for one in (model, copy.deepcopy(model)):
        with row.attempt(one):
            add(one[0])
    train(model, reference)
    add(st.densify(model)[0])


def assign_parametrized(model, reference, row):
    parametrize.register_parametrization(model[0], "weight", Doubled())
    with row.attempt(model):
        model[0].weight = torch.ones(16, 16, dtype=torch.float64)


def remove_filling_parametrization(model, reference, row):
    parametrize.register_parametrization(model[0], "weight", nn.Softmax(dim=1))
    with row.attempt(model):
        parametrize.remove_parametrizations(model[0], "weight")


def normalise(add, remove, name, model, reference, row):
    keep = model[0].weight.mask()
    for one in (model, reference.model):
        torch.manual_seed(0)
        add(one[0])
    adopt(reference, **{name: keep})
    train(model, reference)
    for one in (model, reference.model):
        one.zero_grad()
        remove(one[0])
    adopt(reference, weight=keep)
    train(model, reference)


def sparsify_under_old_weight_norm(model, reference, row):
    model = network()
    reference, mask = Reference(model, {}), {"0.weight_v": random_mask(model)["0.weight"]}
    for one in (model, reference.model):
        nn.utils.weight_norm(one[0])
    adopt(reference, weight_v=mask["0.weight_v"])
    reference.mask_weights()
    train(st.sparsify(model, mask), reference)
    assert not masks_of(st.densify(model))


def ensemble(model, reference, row):
    pairs = [(model, reference), twins(network())]
    stacked, _ = torch.func.stack_module_state([packed for packed, _ in pairs])
    optimizer, call = sgd(stacked.values()), partial(torch.func.functional_call, network())
    for _ in range(2):
        optimizer.zero_grad()
        outputs = torch.vmap(call, (0, None))(stacked, inputs())
        (outputs - 0.5).square().mean((1, 2)).sum().backward()
        optimizer.step()
    for index, (_, dense) in enumerate(pairs):
        optimizer = sgd(dense.model.parameters())
        for _ in range(2):
            step(dense.model, optimizer, inputs())
        for name, parameter in dense.model.named_parameters():
            assert_close(stacked[name][index], parameter)


_remove = partial(parametrize.remove_parametrizations, tensor_name="weight")
ROWS = [
    Row("torch", "`orthogonal` after a load that swaps parameters", load_by_swapping, *DENSIFY_FIRST),
    Row("torch", "adding and removing a pointwise parametrization", pointwise_parametrization),
    Row(
        "torch",
        "a parametrization whose `right_inverse` loses the mask",
        partial(
            parametrize_with,
            lambda layer: parametrize.register_parametrization(layer, "weight", Transposed()),
        ),
        *DENSIFY_FIRST,
    ),
    Row("torch", "`orthogonal`", partial(parametrize_with, parametrizations.orthogonal), *DENSIFY_FIRST),
    Row("torch", "assigning a dense tensor to a parametrized weight", assign_parametrized, *DENSIFY_FIRST),
    Row(
        "torch",
        "removing a parametrization that fills pruned positions",
        remove_filling_parametrization,
        *DENSIFY_FIRST,
    ),
    Row(
        "torch",
        "adding and removing `weight_norm`",
        partial(normalise, parametrizations.weight_norm, _remove, "parametrizations.weight.original1"),
    ),
    Row(
        "torch",
        "adding and removing `spectral_norm`",
        partial(normalise, parametrizations.spectral_norm, _remove, "parametrizations.weight.original"),
    ),
    Row(
        "torch",
        "adding and removing the old `nn.utils.weight_norm`",
        partial(normalise, nn.utils.weight_norm, nn.utils.remove_weight_norm, "weight_v"),
    ),
    Row(
        "torch",
        "adding and removing the old `nn.utils.spectral_norm`",
        partial(normalise, nn.utils.spectral_norm, nn.utils.remove_spectral_norm, "weight_orig"),
    ),
    Row("torch", "`sparsify` under the old `nn.utils.weight_norm`", sparsify_under_old_weight_norm),
    Row("torch", "training the result of `stack_module_state`", ensemble),
]
