"""The optimizers of torch, timm and bitsandbytes, in each mode that hides a weight's shape.

Each must train as on the dense twin, or be refused. The model and the data are not those of the trial.
The suite runs torch's and those that are named below, and `make check NAME=optimizers` runs all.
"""

import contextlib
import copy
import inspect
import os
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import sparsetensor as st
from tests.distributed.test_fsdp import run_sharded
from tests.optim.test_on_values import eight_bit_adamw
from tests.reference import DEVICE, random_mask, twins

# They must work in every mode, so that refusing everything cannot pass.
ELEMENTWISE = {"torch.Adam", "torch.AdamW", "torch.SGD", "torch.RMSprop", "timm.lion", "timm.adabelief"}
# Each of these was wrong without an error in one of the modes.
NOT_IN = {
    "OnValues": {"timm.cadamw", "timm.clion", "timm.adamp"},
    "HostOffload": {"timm.cadamw", "timm.clion", "timm.lamb", "timm.mars", "bitsandbytes.AdamW8bit"},
    "fully_shard": {"timm.cadamw", "torch.Muon", "torch.Adafactor"},
}


def classes_in(module):
    classes = inspect.getmembers(module, inspect.isclass)
    return {name: kind for name, kind in classes if issubclass(kind, torch.optim.Optimizer)}


def optimizers():
    """Return each optimizer's class and arguments by name. A name is left out if its library is missing."""
    found = {f"torch.{name}": (kind, {}) for name, kind in classes_in(torch.optim).items()}
    with contextlib.suppress(ImportError, RuntimeError):  # timm needs a torchvision that imports.
        from timm import optim

        # Kron, which is refused by name, needs 10 GB for the dense twin. The fused ones need apex.
        for name in optim.list_optimizers(exclude_filters=["bnb*", "fused*", "kron*"]):
            kind = optim.get_optimizer_class(name)
            found[f"timm.{name}"] = (kind.func, kind.keywords) if isinstance(kind, partial) else (kind, {})
    eight_bit_adamw("bitsandbytes.optim")
    import bitsandbytes

    found |= {f"bitsandbytes.{name}": (kind, {}) for name, kind in classes_in(bitsandbytes.optim).items()}
    if "ALL_OPTIMIZERS" not in os.environ:
        named = ELEMENTWISE.union(*NOT_IN.values())
        found = {name: made for name, made in found.items() if name in named or name.startswith("torch.")}
    return {name: (kind, _with_options(kind) | arguments) for name, (kind, arguments) in found.items()}


def _with_options(kind):
    """Several optimizers use a norm or a mean only under these options."""
    options = {"lr": 1e-3, "weight_decay": 0.05, "momentum": 0.9}
    return {name: value for name, value in options.items() if name in inspect.signature(kind).parameters}


def train(model, optimizer):
    generator = torch.Generator().manual_seed(1)
    for _ in range(8):
        inputs = torch.randn(16, 200, generator=generator).to(DEVICE)
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :8]).square().sum().backward()
        optimizer.step()


def in_mode(mode, model, kind, arguments):
    if mode == "fully_shard":
        return kind(st.distributed.fully_shard(model).parameters(), **arguments)
    options = {"bucket_size": 4500} if mode == "HostOffload" else {}
    return getattr(st.optim, mode)(model.parameters(), kind, **options, **arguments)


def kept_values(parameter, mask):
    if isinstance(parameter, DTensor):
        return parameter.full_tensor().flatten()[: None if mask is None else -1]
    return parameter.to_dense().flatten() if mask is None else parameter.to_dense()[mask]


def trained_twins(kind, arguments):
    """Return a packed model, and its reference after training."""
    torch.manual_seed(0)
    layers = (
        nn.Linear(200, 260, False),
        nn.BatchNorm1d(260, affine=False),
        nn.Tanh(),
        nn.Linear(260, 8, False),
    )
    dense = nn.Sequential(*layers, *[nn.LayerNorm(8)] * (kind is not torch.optim.Muon)).to(DEVICE)
    model, reference = twins(dense, random_mask(dense, 0.1))
    train(reference.model, reference.optimizer(partial(kind, **arguments)))
    return model, reference


def outcome(mode, kind, arguments):
    """Return "matches", "refused", "wrong", or "unusable" for one that cannot train the dense twin."""
    try:
        model, reference = trained_twins(kind, arguments)
    except (TypeError, ValueError, RuntimeError, NotImplementedError):
        return "unusable"
    masks = [reference.masks.get(parameter) for parameter in reference.model.parameters()]

    def values(one):
        return [kept_values(parameter.detach(), mask) for parameter, mask in zip(one.parameters(), masks)]

    before = values(copy.deepcopy(model))
    try:
        train(model, in_mode(mode, model, kind, arguments))
    except ValueError as error:
        assert "not elementwise" in str(error) and all(map(torch.equal, values(model), before))
        return "refused"
    except (
        RuntimeError,
        AssertionError,
    ) as error:  # DTensor lacks one of its ops, so it cannot step a dense sharded model either.
        assert mode == "fully_shard"
        with pytest.raises(type(error)):
            train(
                dense := fully_shard(st.densify(trained_twins(kind, arguments)[0])),
                kind(dense.parameters(), **arguments),
            )
        return "unusable"
    # Quantized state rounds by blocks, which hold other entries in the dense twin. So the two may differ by
    # as much as quantizing changes each of them.
    exact = getattr(sys.modules[kind.__module__], kind.__name__.replace("8bit", "32bit"))
    unquantized = reference if exact is kind else trained_twins(exact, arguments)[1]
    for ours, theirs, start, wide in zip(
        values(model), values(reference.model), before, values(unquantized.model)
    ):
        if not (ours - theirs).norm() <= 0.02 * (theirs - start).norm() + 2 * (theirs - wide).norm():
            return "wrong"
    return "matches"


def sweep(rank, mode):
    with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.filterwarnings("ignore", module="timm|bitsandbytes|torch")
        outcomes = {name: outcome(mode, *made) for name, made in optimizers().items()}
    names = {kind: {name for name in outcomes if outcomes[name] == kind} for kind in set(outcomes.values())}
    print(mode, {kind: len(some) for kind, some in names.items()}, sorted(names["unusable"]))
    assert "wrong" not in names, sorted(names["wrong"])
    assert (
        ELEMENTWISE & outcomes.keys() <= names["matches"]
        and NOT_IN[mode] & outcomes.keys() <= names["refused"]
    )


@pytest.mark.slow
@pytest.mark.equivalence
@pytest.mark.parametrize("mode", NOT_IN)
def test_no_optimizer_is_silently_wrong(mode):
    run_sharded(sweep, mode) if mode == "fully_shard" else sweep(0, mode)
