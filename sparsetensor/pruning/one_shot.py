"""Masks computed once. Each function returns what `sparsify` takes, and leaves the model as it is."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import nn

from ..base.arguments import check_choice, check_count, check_fraction
from ..tensor import SparseTensor
from . import budgets, calibration
from .budgets import Budget
from .selection import checked_ranks, is_wide
from .weights import Selectors, input_major, prunable

Mask = dict[str, torch.Tensor]


def magnitude(
    model: nn.Module,
    sparsity: float,
    *,
    budget: Budget = "global",
    include: Selectors = None,
    exclude: Selectors = None,
) -> Mask:
    """A mask that prunes the weights of smallest magnitude, for every parameter of two or more dimensions.

    Exactly `round(sparsity * n)` of n weights are pruned. Entries that are pruned already go first, and of
    equal magnitudes the earlier ones. Below a sparsity of 1, every layer keeps a weight.

    Args:
        sparsity: the fraction to prune, from 0 to 1.
        budget: "global" compares weights across all layers; "uniform" prunes that fraction of each layer;
            "erk" leaves small layers denser.
        include, exclude: names or shell patterns of parameters or modules, module types, or modules.
    """
    return by_magnitude(_checked(model, sparsity, budget, include, exclude), sparsity, budget)


def by_magnitude(weights: Mapping[str, torch.Tensor], sparsity: float, budget: Budget) -> Mask:
    return _by_scores(weights, lambda name: weights[name].to_dense(), sparsity, budget)


def random(
    model: nn.Module,
    sparsity: float,
    *,
    budget: Budget = "uniform",
    seed: int = 0,
    include: Selectors = None,
    exclude: Selectors = None,
) -> Mask:
    """A random mask. It depends on `seed`, not on PyTorch's generators, so every rank gets the same one."""
    check_count(seed, "seed", 0)
    weights = _checked(model, sparsity, budget, include, exclude)
    places = {name: place for place, name in enumerate(weights)}
    return _by_scores(weights, lambda name: noise(weights[name], seed, places[name]), sparsity, budget)


def snip(
    model: nn.Module,
    sparsity: float,
    batches: Iterable[Any],
    loss_fn: Callable[[nn.Module, Any], torch.Tensor] | None = None,
    *,
    budget: Budget = "global",
    include: Selectors = None,
    exclude: Selectors = None,
) -> Mask:
    """Keep the largest `|weight * gradient|`, for the loss summed over the batches (Lee et al.).

    Args:
        loss_fn: `loss_fn(model, batch)` gives the loss. By default, the model's output or its `.loss`.
    """
    weights = _checked(model, sparsity, budget, include, exclude)
    if isinstance(loss_fn, nn.Module):
        raise TypeError(
            "loss_fn takes the model and a batch: `lambda model, batch: loss(model(batch[0]), batch[1])`"
        )
    with calibration.gradients(model, weights, batches, loss_fn) as gradient_of:
        return _by_scores(
            weights, lambda name: gradient_of(name).mul_(weights[name].to_dense()), sparsity, budget
        )


def wanda(
    model: nn.Module,
    sparsity: float,
    batches: Iterable[Any],
    *,
    budget: Literal["uniform", "erk", "row"] = "uniform",
    power: float = 2,
    include: Selectors = None,
    exclude: Selectors = None,
) -> Mask:
    """Keep the largest `|weight| * norm ** power`, with the norm of the weight's input over the batches.

    The defaults give torchao's masks. Sun et al.'s own rule is `budget="row", power=1`, which keeps as many
    for each output. A weight whose input is not seen, such as an embedding, is ranked by magnitude.
    """
    check_fraction(sparsity)
    check_choice(budget, "budget", ("uniform", "erk", "row"))
    if isinstance(power, bool) or not isinstance(power, int | float) or not 0 < power < float("inf"):
        raise ValueError(f"power must be a positive number, not {power!r}")
    weights = prunable(model, include, exclude)
    squares, flipped = calibration.squared_input_norms(model, weights, batches), input_major(model)

    def scores(name: str) -> torch.Tensor:
        weight = weights[name].to_dense()
        return weight * squares[name] ** (power / 2) if name in squares else weight

    if budget != "row":
        return _by_scores(weights, scores, sparsity, budget)
    mask = {}
    for name, count in budgets.layer_counts(_shapes(weights), sparsity, "uniform").items():
        ranks = _ranks(name, weights[name], scores, is_wide([weights[name]])).view(weights[name].shape)
        by_output = ranks.transpose(0, 1) if id(weights[name]) in flipped else ranks
        each, more = divmod(count, max(1, len(by_output)))
        counts = each + (torch.arange(len(by_output), device=ranks.device) < more)
        keep = _best_of_rows(by_output.flatten(1), counts[:, None]).view(by_output.shape)
        mask[name] = keep.transpose(0, 1) if id(weights[name]) in flipped else keep
    return mask


def n_of_m(
    model: nn.Module, n: int = 2, m: int = 4, *, include: Selectors = None, exclude: Selectors = None
) -> Mask:
    """Keep the n largest of every m consecutive weights along each layer's inputs."""
    check_count(n, "n")
    check_count(m, "m", n)
    weights, flipped, mask = prunable(model, include, exclude), input_major(model), {}
    for name, weight in weights.items():
        inputs = 0 if id(weight) in flipped else 1
        if weight.shape[inputs] % m:
            raise ValueError(
                f"parameter {name!r} has {weight.shape[inputs]} inputs, which is no multiple of {m}: "
                "name it in exclude"
            )
        ranks = _ranks(name, weight, lambda name: weights[name].to_dense(), is_wide([weight]))
        ranks = ranks.view(weight.shape).movedim(inputs, -1)
        mask[name] = _best_of_rows(ranks.reshape(-1, m), n).view(ranks.shape).movedim(-1, inputs)
    return mask


def noise(weight: torch.Tensor, *seeds: int) -> torch.Tensor:
    """Positive scores in a random order. Drawn as bits, since `rand` has too few values for a large layer."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(tuple(map(int, seeds))).encode()))
    bits = torch.empty(weight.shape, dtype=torch.int32, device="cpu")
    return bits.random_(2**24, 2**30, generator=generator).view(torch.float32).to(weight.device)


def _checked(model: nn.Module, sparsity: float, budget: str, include: Selectors, exclude: Selectors) -> Mask:
    check_fraction(sparsity)
    budgets.check_budget(budget, model)
    return prunable(model, include, exclude)


def _shapes(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


@torch.no_grad()
def _ranks(
    name: str, weight: torch.Tensor, scores: Callable[[str], torch.Tensor], wide: bool
) -> torch.Tensor:
    """0 for an entry that is pruned already, so that even a kept zero outlasts it."""
    ranks = checked_ranks(scores(name), wide, f"the score of parameter {name!r}").add_(1)
    return ranks.mul_(weight.mask().reshape(-1)) if isinstance(weight, SparseTensor) else ranks


def _by_scores(
    weights: Mapping[str, torch.Tensor],
    scores: Callable[[str], torch.Tensor],
    sparsity: float,
    budget: Budget,
) -> Mask:
    wide = is_wide(weights.values())
    kept = budgets.best(
        _shapes(weights), lambda n: _ranks(n, weights[n], scores, wide), sparsity, budget, wide
    )
    return {name: keep.view(weights[name].shape) for name, keep in kept}


def _best_of_rows(ranks: torch.Tensor, counts: torch.Tensor | int) -> torch.Tensor:
    keep = torch.empty_like(ranks, dtype=torch.bool, memory_format=torch.contiguous_format)
    length = ranks.shape[1]
    places = torch.arange(length, device=ranks.device)
    counts = torch.as_tensor(counts, device=ranks.device).expand(len(ranks), 1)
    at_once = 2**20 // max(1, length) + 1
    for rows, count, kept in zip(ranks.split(at_once), counts.split(at_once), keep.split(at_once)):
        kept.scatter_(1, rows.argsort(dim=1, stable=True), places >= length - count)
    return keep
