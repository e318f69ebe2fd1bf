"""One-shot pruning methods. Each returns a mask for `sparsify`, and does not change the model."""

import math
import zlib
from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import nn

from ..base.arguments import check_choice, check_count
from ..model.weight import Weight
from . import calibration
from .batches import Batch
from .budgets import BUDGETS, Budget, Quota
from .from_scores import Mask, Scores, choose_mask
from .layouts import layouts_of
from .model_weights import ModelWeights
from .sparsities import NOfM, parse_sparsity
from .weights import Selectors, chosen_weights, prunable_weights


def magnitude(
    model: nn.Module,
    sparsity: float | str,
    *,
    budget: Budget = "global",
    include: Selectors = None,
    exclude: Selectors = None,
) -> Mask:
    """Return a mask that prunes the weights of smallest magnitude.

    Exactly `round(sparsity * n)` of n weights are pruned. Among equal magnitudes, earlier entries are pruned
    first. Below a sparsity of 1, every layer keeps at least one weight. Entries that are already pruned rank
    lowest and stay pruned, with a warning if the mask then keeps fewer weights than requested.

    Args:
        model: a dense or packed model. It is not changed.
        sparsity: the fraction to prune, from 0 to 1, or "n:m", such as "2:4", which keeps n of every m
            consecutive weights along each layer's inputs, and ignores `budget`.
        budget: how layers share the kept weights. "global" compares weights across all layers, "uniform"
            prunes that fraction of each layer, and "erk" leaves small layers denser.
        include: the parameters to prune, as names or shell patterns of parameters or modules, "re:" and a
            regular expression, module types or their names, or modules. By default, the matrices of all
            products and embeddings, but no gain, bias, position table or adapter.
        exclude: the parameters to leave alone, in the same forms. It wins over `include`.

    Returns:
        A bool tensor for each pruned parameter's name, true where a weight is kept. The mask of a sharded
        parameter is a DTensor, and a rank of a pipeline gets the masks of its own stage.

    Raises:
        ValueError: a name matches nothing, no parameter is left to prune, or a weight is NaN.

    Example:
        >>> model = nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 2))
        >>> mask = st.pruning.magnitude(model, 0.9, exclude="2")
        >>> {name: int(keep.sum()) for name, keep in mask.items()}
        {'0.weight': 10}
        >>> model = st.sparsify(model, mask)
    """
    quota = _checked_quota(sparsity, budget)
    return choose_mask(Scores.magnitudes(chosen_weights(model, include, exclude)), layouts_of(model), quota)


def random(
    model: nn.Module,
    sparsity: float | str,
    *,
    budget: Budget = "uniform",
    seed: int = 0,
    include: Selectors = None,
    exclude: Selectors = None,
) -> Mask:
    """Return a mask that prunes weights at random.

    Args:
        model: a dense or packed model. It is not changed.
        sparsity: the fraction to prune, from 0 to 1, or "n:m" as for `magnitude`.
        budget: how layers share the kept weights, as for `magnitude`.
        seed: determines the mask. PyTorch's global seed is not used, so every rank gets the same mask.
        include: the parameters to prune, as for `magnitude`.
        exclude: the parameters to leave alone, as for `magnitude`.

    Example:
        >>> int(st.pruning.random(nn.Linear(10, 10), 0.75, seed=1)["weight"].sum())
        25
    """
    check_count(seed, "seed", least=0)
    quota = _checked_quota(sparsity, budget)
    return random_mask(model, chosen_weights(model, include, exclude), quota, seed)


def random_mask(model: nn.Module, weights: ModelWeights, quota: Quota | NOfM, seed: int) -> Mask:
    numbers = {name: number for number, name in enumerate(weights.shapes)}
    scores = Scores(weights, lambda name, weight: random_scores(weights.own[name], seed, numbers[name]))
    return choose_mask(scores, layouts_of(model), quota)


def snip(
    model: nn.Module,
    sparsity: float | str,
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
        sparsity: the fraction to prune, from 0 to 1, or "n:m" as for `magnitude`.
        batches: a list or loader of batches on the model's device. The loss is summed over them.
        loss_fn: `loss_fn(model, batch)` gives a batch's loss. By default the model is called as in `wanda`,
            and the loss is its output or that output's `.loss`.
        budget: how layers share the kept weights, as for `magnitude`.
        include: the parameters to prune, as for `magnitude`.
        exclude: the parameters to leave alone, as for `magnitude`.

    Raises:
        TypeError: the loss is not a scalar with a gradient, or the model's forward does not accept a batch.

    Example:
        >>> def loss_fn(model, x):
        ...     return (model(x) - x).square().mean()
        >>> mask = st.pruning.snip(nn.Linear(10, 10), 0.8, [torch.randn(32, 10)], loss_fn)
        >>> int(mask["weight"].sum())
        20
    """
    quota = _checked_quota(sparsity, budget)
    weights = prunable_weights(model, include, exclude)
    if isinstance(loss_fn, nn.Module):
        raise TypeError(
            "loss_fn takes the model and a batch: `lambda model, batch: loss(model(batch[0]), batch[1])`"
        )
    layouts = layouts_of(model)
    with calibration.summed_gradients(model, weights, layouts, batches, loss_fn) as gradient_of:
        scores = Scores(ModelWeights(model, weights), lambda name, w: gradient_of(name).mul_(w.to_dense()))
        return choose_mask(scores, layouts, quota)


def wanda(
    model: nn.Module,
    sparsity: float | str,
    batches: Iterable[object],
    *,
    budget: Literal["uniform", "erk", "row"] = "uniform",
    power: float = 2,
    include: Selectors = None,
    exclude: Selectors = None,
) -> Mask:
    """Return a mask that keeps the largest `|weight| * norm ** power`, which is Wanda (Sun et al.).

    The norm is that of the input feature that the weight multiplies, over all batches, without the padding
    that an `attention_mask` marks. An expert is scored on the tokens that are routed to it. A weight without
    inputs, such as an embedding, is ranked by magnitude. A weight that no batch reaches is also ranked by
    magnitude, with a warning. The defaults give torchao's masks, and the paper's own rule is
    `budget="row", power=1`. For a pretrained model, `sparsetensor.prune` is far more accurate.

    Args:
        model: a dense or packed model. It is run in eval mode, and then left as it was.
        sparsity: the fraction to prune, from 0 to 1, or "n:m" as for `magnitude`.
        batches: a list or loader of inputs on the model's device. A dict is passed as `model(**batch)`, a
            tuple or list as `model(*batch)`, and anything else as `model(batch)`.
        budget: "uniform" and "erk" are as for `magnitude`. "row" keeps equally many weights for each of a
            layer's outputs.
        power: the exponent of the norm, above zero.
        include: the parameters to prune, as for `magnitude`.
        exclude: the parameters to leave alone, as for `magnitude`.

    Raises:
        TypeError: the model's forward does not accept a batch, as when the batch includes the labels.

    Example:
        >>> mask = st.pruning.wanda(nn.Linear(10, 3), 0.5, [torch.randn(32, 10)], budget="row", power=1)
        >>> mask["weight"].sum(dim=1).tolist()
        [5, 5, 5]
    """
    parsed = parse_sparsity(sparsity)
    check_choice(budget, "budget", ("uniform", "erk", "row"))
    if isinstance(power, bool) or not isinstance(power, int | float) or not 0 < power < math.inf:
        raise ValueError(f"power must be a positive number, not {power!r}")
    weights, layouts = prunable_weights(model, include, exclude), layouts_of(model)
    squared_norms = calibration.squared_input_norms(model, weights, layouts, batches)

    def scores_of(name: str, weight: torch.Tensor) -> torch.Tensor:
        return weight.to_dense() * squared_norms[name] ** (power / 2) if name in squared_norms else weight

    quota = parsed if isinstance(parsed, NOfM) else Quota(parsed, budget)
    return choose_mask(
        Scores(ModelWeights(model, weights), scores_of), layouts, quota, ranked_apart=squared_norms
    )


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
        ValueError: a layer's number of inputs is not a multiple of m.

    Example:
        >>> st.pruning.n_of_m(nn.Linear(8, 1))["weight"].view(2, 4).sum(dim=1).tolist()
        [2, 2]
    """
    check_count(n, "n")
    check_count(m, "m", least=n)
    return magnitude(model, f"{n}:{m}", include=include, exclude=exclude)


def random_scores(weight: Weight, *seeds: int) -> torch.Tensor:
    """Return positive scores in the weight's shape, in a random order that depends on the seeds alone."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(tuple(map(int, seeds))).encode()))
    # The scores are drawn as bit patterns, since `rand` has too few distinct values for a large layer.
    bits = torch.empty(weight.shape, dtype=torch.int32, device="cpu")
    return bits.random_(2**24, 2**30, generator=generator).view(torch.float32).to(weight.device)


def _checked_quota(sparsity: float | str, budget: Budget) -> Quota | NOfM:
    parsed = parse_sparsity(sparsity)
    check_choice(budget, "budget", BUDGETS)
    return parsed if isinstance(parsed, NOfM) else Quota(parsed, budget)
