"""Test cases that train a packed model for a few steps, and compare it with a masked dense model."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn

from ..backends import route
from ..model.convert import sparsify
from .cases import Case, WrongNumber
from .target import Target

_STEPS, _TOKENS, _WIDTH = 3, 40, 64
# How far a parameter may be from the reference, relative to the size of its update. This allows for TF32.
_TOLERANCE = {torch.float32: 0.005, torch.bfloat16: 0.05}

MakeOptimizer = Callable[[Iterator[nn.Parameter]], torch.optim.Optimizer]
sgd: MakeOptimizer = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
# With its default eps, Adam would take a full step for a gradient that is only rounding noise.
_adamw: MakeOptimizer = partial(torch.optim.AdamW, lr=0.01, eps=1e-3)


class ModelPair:
    """A packed model with a mask of each encoding, and its dense reference with masked gradients."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.reference = nn.Sequential(nn.Linear(_WIDTH, 96), nn.GELU(), nn.Linear(96, _WIDTH)).to(device)
        masks = {}
        for name, sparsity in (("0.weight", 0.7), ("2.weight", 0.98)):
            weight = self.reference.get_parameter(name)
            masks[name] = (torch.rand(weight.shape) >= sparsity).to(device)
            weight.detach().mul_(masks[name])
        self._start = copy.deepcopy(self.reference)
        self.packed = sparsify(copy.deepcopy(self.reference), masks)
        for name, kept in masks.items():
            self.reference.get_parameter(name).register_hook(kept.mul)

    def batches(self, ranks: int = 1) -> torch.Tensor:
        """Return inputs of the shape (steps, ranks, tokens, features)."""
        return torch.randn(_STEPS, ranks, _TOKENS, _WIDTH).to(self.device)

    def expect_same_updates(self, dtype: torch.dtype) -> None:
        """Compare the updates. Comparing only the weights would pass a model that did not train."""
        for name, ours in self.packed.named_parameters():
            theirs = self.reference.get_parameter(name).detach()
            start = self._start.get_parameter(name).detach()
            apart, moved = float((ours.detach().to_dense() - theirs).norm()), float((theirs - start).norm())
            if not apart < _TOLERANCE[dtype] * moved:
                raise WrongNumber(f"{name} is {apart:.3g} from the dense model's, which moved by {moved:.3g}")


def step(
    model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor, dtype: torch.dtype
) -> None:
    """Take a training step of a float32 model, under autocast if `dtype` is not float32."""
    optimizer.zero_grad()
    with nullcontext() if dtype is torch.float32 else torch.autocast(inputs.device.type, dtype):
        out = model(inputs)
    (out.float() - inputs).square().mean().backward()
    optimizer.step()


def train(model: nn.Module, make_optimizer: MakeOptimizer, batches: torch.Tensor, dtype: torch.dtype) -> None:
    optimizer = make_optimizer(model.parameters())
    for inputs in batches:
        step(model, optimizer, inputs, dtype)


def _training(target: Target, dtype: torch.dtype, *, make_optimizer: MakeOptimizer) -> None:
    models = ModelPair(target.device)
    batches = models.batches()
    train(models.reference, make_optimizer, batches, dtype)
    # Under autocast, force the dense route, which a GPU's training step takes. A CPU would otherwise compile
    # more product kernels.
    with nullcontext() if dtype is torch.float32 else route("dense"):
        train(models.packed, make_optimizer, batches, dtype)
    models.expect_same_updates(dtype)


def cases() -> Iterator[Case]:
    for name, make_optimizer in (("SGD", sgd), ("AdamW", _adamw)):
        yield Case("training", name, list(_TOLERANCE), partial(_training, make_optimizer=make_optimizer))
