"""Masks that are computed once. Each function returns what `sparsify` takes, and changes no model."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, cast

import torch
from torch import nn

from ..base.arguments import check_choice, check_count, check_fraction
from ..tensor import SparseTensor
from . import calibration
from .budgets import Budget, Quota, Ranking, check_budget, keep_best, shapes_of, uniform_counts
from .calibration import Batch
from .selection import key_dtype_for, sort_keys
from .weights import Selectors, ids_of_transposed_weights, prunable_weights

Mask = dict[str, torch.Tensor]
# Computes the named weight's scores, in its shape, plain or packed. Only their magnitudes count.
Scorer = Callable[[str], torch.Tensor]


def magnitude(
    model: nn.Module,
    sparsity: float,
    *,
    budget: Budget = "global",
    include: Selectors = None,
    exclude: Selectors = None,
) -> Mask:
    """Return a mask that prunes the weights of smallest magnitude.

    Exactly `round(sparsity * n)` of n weights are pruned. Entries that are pruned already go first, and of
    equal magnitudes the earlier ones. Below a sparsity of 1, every layer keeps a weight.

    Args:
        model: a dense or packed model. It is not changed.
        sparsity: the fraction to prune, from 0 to 1.
        budget: how layers share the kept weights. "global" compares weights across all layers, "uniform"
            prunes that fraction of each layer, and "erk" leaves small layers denser.
        include: the parameters to prune, as names or shell patterns of parameters or modules, module types,
            or modules. By default, all. Only floating-point ones of two or more dimensions are pruned.
        exclude: the parameters to leave alone, in the same forms. It wins over `include`.

    Returns:
        A bool tensor for each pruned parameter's name, true where a weight is kept.

    Raises:
        ValueError: a name matches nothing, no parameter is left to prune, or a weight is NaN.

    Example:
        >>> model = nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 2))
        >>> mask = st.pruning.magnitude(model, 0.9, exclude="2")
        >>> {name: int(keep.sum()) for name, keep in mask.items()}
        {'0.weight': 10}
        >>> model = st.sparsify(model, mask)
    """
    quota = _checked_quota(model, sparsity, budget)
    return mask_by_magnitude(prunable_weights(model, include, exclude), quota)


def random(
    model: nn.Module,
    sparsity: float,
    *,
    budget: Budget = "uniform",
    seed: int = 0,
    include: Selectors = None,
    exclude: Selectors = None,
) -> Mask:
    """Return a mask that prunes weights at random.

    Args:
        model: a dense or packed model. It is not changed.
        sparsity: the fraction to prune, from 0 to 1.
        budget: how layers share the kept weights, as for `magnitude`.
        seed: decides the mask. PyTorch's generators play no part, so every rank gets the same one.
        include: the parameters to prune, as for `magnitude`.
        exclude: the parameters to leave alone, as for `magnitude`.

    Example:
        >>> int(st.pruning.random(nn.Linear(10, 10), 0.75, seed=1)["weight"].sum())
        25
    """
    check_count(seed, "seed", least=0)
    quota = _checked_quota(model, sparsity, budget)
    weights = prunable_weights(model, include, exclude)
    numbers = {name: number for number, name in enumerate(weights)}
    return _mask_by_scores(weights, lambda name: random_scores(weights[name], seed, numbers[name]), quota)


def snip(
    model: nn.Module,
    sparsity: float,
    batches: Iterable[Batch],
    loss_fn: Callable[[nn.Module, Batch], torch.Tensor] | None = None,
    *,
    budget: Budget = "global",
    include: Selectors = None,
    exclude: Selectors = None,
) -> Mask:
    """Return a mask that keeps the largest `|weight * gradient|`, which is SNIP (Lee et al.).

    Args:
        model: a dense or packed model. It is run, and then left as it was.
        sparsity: the fraction to prune, from 0 to 1.
        batches: a list or loader of batches on the model's device. The loss is summed over them.
        loss_fn: `loss_fn(model, batch)` gives a batch's loss. By default the model is called as in `wanda`,
            and the loss is its output or that output's `.loss`.
        budget: how layers share the kept weights, as for `magnitude`.
        include: the parameters to prune, as for `magnitude`.
        exclude: the parameters to leave alone, as for `magnitude`.

    Raises:
        TypeError: the loss is no scalar with a gradient, or the model does not take a batch's parts.

    Example:
        >>> def loss_fn(model, x):
        ...     return (model(x) - x).square().mean()
        >>> mask = st.pruning.snip(nn.Linear(10, 10), 0.8, [torch.randn(32, 10)], loss_fn)
        >>> int(mask["weight"].sum())
        20
    """
    quota = _checked_quota(model, sparsity, budget)
    weights = prunable_weights(model, include, exclude)
    if isinstance(loss_fn, nn.Module):
        raise TypeError(
            "loss_fn takes the model and a batch: `lambda model, batch: loss(model(batch[0]), batch[1])`"
        )
    with calibration.summed_gradients(model, weights, batches, loss_fn) as gradient_of:
        return _mask_by_scores(weights, lambda name: gradient_of(name).mul_(weights[name].to_dense()), quota)


def wanda(
    model: nn.Module,
    sparsity: float,
    batches: Iterable[object],
    *,
    budget: Literal["uniform", "erk", "row"] = "uniform",
    power: float = 2,
    include: Selectors = None,
    exclude: Selectors = None,
) -> Mask:
    """Return a mask that keeps the largest `|weight| * norm ** power`, which is Wanda (Sun et al.).

    The norm is that of the input feature that the weight multiplies, over all batches. A weight whose input
    is not seen, such as an embedding, is ranked by magnitude. The defaults give torchao's masks, and the
    paper's own rule is `budget="row", power=1`.

    Args:
        model: a dense or packed model. It is run in eval mode, and then left as it was.
        sparsity: the fraction to prune, from 0 to 1.
        batches: a list or loader of inputs on the model's device. A dict is passed as `model(**batch)`, a
            tuple or list as `model(*batch)`, and anything else as `model(batch)`.
        budget: "uniform" and "erk" are as for `magnitude`. "row" keeps equally many weights for each of a
            layer's outputs.
        power: the exponent of the norm, above zero.
        include: the parameters to prune, as for `magnitude`.
        exclude: the parameters to leave alone, as for `magnitude`.

    Raises:
        TypeError: the model does not take a batch's parts, as when one of them is the labels.

    Example:
        >>> mask = st.pruning.wanda(nn.Linear(10, 3), 0.5, [torch.randn(32, 10)], budget="row", power=1)
        >>> mask["weight"].sum(dim=1).tolist()
        [5, 5, 5]
    """
    check_fraction(sparsity)
    check_choice(budget, "budget", ("uniform", "erk", "row"))
    if isinstance(power, bool) or not isinstance(power, int | float) or not 0 < power < float("inf"):
        raise ValueError(f"power must be a positive number, not {power!r}")
    weights = prunable_weights(model, include, exclude)
    squared_norms = calibration.squared_input_norms(model, weights, batches)

    def scores_of(name: str) -> torch.Tensor:
        weight = weights[name]
        return weight.to_dense() * squared_norms[name] ** (power / 2) if name in squared_norms else weight

    if budget == "row":
        return _mask_by_output(weights, scores_of, sparsity, ids_of_transposed_weights(model))
    return _mask_by_scores(weights, scores_of, Quota(sparsity, budget))


def n_of_m(
    model: nn.Module, n: int = 2, m: int = 4, *, include: Selectors = None, exclude: Selectors = None
) -> Mask:
    """Return a mask that keeps the n largest of every m consecutive weights along each layer's inputs.

    Args:
        model: a dense or packed model. It is not changed.
        n: how many weights of each group are kept.
        m: the size of a group.
        include: the parameters to prune, as for `magnitude`.
        exclude: the parameters to leave alone, as for `magnitude`.

    Raises:
        ValueError: a layer's number of inputs is no multiple of m.

    Example:
        >>> st.pruning.n_of_m(nn.Linear(8, 1))["weight"].view(2, 4).sum(dim=1).tolist()
        [2, 2]
    """
    check_count(n, "n")
    check_count(m, "m", least=n)
    weights = prunable_weights(model, include, exclude)
    transposed = ids_of_transposed_weights(model)
    mask = {}
    for name, weight in weights.items():
        input_dim = 0 if id(weight) in transposed else 1
        if weight.shape[input_dim] % m:
            raise ValueError(
                f"parameter {name!r} has {weight.shape[input_dim]} inputs, which is no multiple of {m}: "
                "name it in exclude"
            )
        keys = _weight_keys(name, weight, lambda name: weights[name], key_dtype_for([weight]))
        keys = keys.view(weight.shape).movedim(input_dim, -1)
        mask[name] = _keep_highest_in_rows(keys.reshape(-1, m), n).view(keys.shape).movedim(-1, input_dim)
    return mask


def mask_by_magnitude(weights: Mapping[str, torch.Tensor], quota: Quota) -> Mask:
    return _mask_by_scores(weights, lambda name: weights[name], quota)


def random_scores(weight: torch.Tensor, *seeds: int) -> torch.Tensor:
    """Return positive scores in the weight's shape, in a random order that depends on the seeds alone."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(tuple(map(int, seeds))).encode()))
    # They are drawn as bits, since `rand` has too few distinct values for a large layer.
    bits = torch.empty(weight.shape, dtype=torch.int32, device="cpu")
    return bits.random_(2**24, 2**30, generator=generator).view(torch.float32).to(weight.device)


def _checked_quota(model: nn.Module, sparsity: float, budget: Budget) -> Quota:
    check_fraction(sparsity)
    check_budget(budget, model)
    return Quota(sparsity, budget)


@torch.no_grad()
def _weight_keys(name: str, weight: torch.Tensor, scores_of: Scorer, key_dtype: torch.dtype) -> torch.Tensor:
    """Return the weight's flat sort keys. Entries that are pruned already come lowest, below a kept zero."""
    keys = sort_keys(scores_of(name), key_dtype, f"the score of parameter {name!r}").add_(1)
    if isinstance(weight, SparseTensor) and weight.numel():
        pieces = min(32, weight.numel() // 2**20 + 1)  # So the whole mask never stands beside the keys.
        for rows, weight_rows in zip(keys.view(weight.shape).chunk(pieces), weight.detach().chunk(pieces)):
            rows.masked_fill_(cast(SparseTensor, weight_rows).mask().logical_not_(), 0)
    return keys


def _mask_by_scores(weights: Mapping[str, torch.Tensor], scores_of: Scorer, quota: Quota) -> Mask:
    key_dtype = key_dtype_for(weights.values())

    def keys_of(name: str) -> torch.Tensor:
        return _weight_keys(name, weights[name], scores_of, key_dtype)

    ranking = Ranking(shapes_of(weights), keys_of, key_dtype)
    return {name: keep.view(weights[name].shape) for name, keep in keep_best(ranking, quota)}


def _mask_by_output(
    weights: Mapping[str, torch.Tensor], scores_of: Scorer, sparsity: float, transposed: set[int]
) -> Mask:
    """Keep equally many weights for each output. The first outputs keep one more, to make a layer's count."""
    mask = {}
    for name, count in uniform_counts(shapes_of(weights), sparsity).items():
        weight = weights[name]
        output_dim = 1 if id(weight) in transposed else 0
        keys = _weight_keys(name, weight, scores_of, key_dtype_for([weight])).view(weight.shape)
        keys = keys.transpose(0, output_dim)
        per_output, remainder = divmod(count, max(1, len(keys)))
        counts = per_output + (torch.arange(len(keys), device=keys.device) < remainder)
        keep = _keep_highest_in_rows(keys.flatten(1), counts[:, None])
        mask[name] = keep.view(keys.shape).transpose(0, output_dim)
    return mask


def _keep_highest_in_rows(keys: torch.Tensor, counts: torch.Tensor | int) -> torch.Tensor:
    """Return a mask of each row's highest keys. `counts` is one number, or a column with one for each row."""
    keep = torch.empty_like(keys, dtype=torch.bool, memory_format=torch.contiguous_format)
    row_count, length = keys.shape
    columns = torch.arange(length, device=keys.device)
    counts = torch.as_tensor(counts, device=keys.device).expand(row_count, 1)
    at_once = 2**20 // max(1, length) + 1  # Sorting a few rows at a time bounds the temporaries.
    for rows, count, kept in zip(keys.split(at_once), counts.split(at_once), keep.split(at_once)):
        kept.scatter_(1, rows.argsort(dim=1, stable=True), columns >= length - count)
    return keep
