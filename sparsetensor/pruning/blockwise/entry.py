"""`prune`: its arguments, and the order of its work."""

from collections.abc import Iterable, Mapping
from typing import Literal, TypeVar

import torch
from torch import nn

from ...base.arguments import check_choice, check_count
from ...model.distributed_module import DistributedModule
from ...model.swapping import converting
from ..layouts import layouts_of
from ..sparsities import NOfM, parse_sparsity
from ..undisturbed import evaluating, own_generators, unwrapped
from ..weights import Selectors, prunable_weights
from .blocks import Block
from .one_block import METHODS
from .plan import check_plan, make_plan
from .replay import without_caches
from .walk import Settings, Walk

Model = TypeVar("Model", bound=nn.Module)


def prune(
    model: Model,
    sparsity: float | str,
    batches: Iterable[object],
    *,
    method: Literal["admm", "sparsegpt", "wanda", "magnitude"] = "admm",
    tune: int = 2,
    budget: Literal["uniform", "owl"] = "uniform",
    include: Selectors = None,
    exclude: Selectors = None,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Model:
    """Choose a trained model's mask, repair the kept weights and pack them, in place, and return the model.

    It works on one block at a time. After an error or Ctrl-C, each block is either finished or untouched.

    Args:
        model: a dense or packed model, before DDP or `torch.compile` wraps it. It is run in eval mode.
        sparsity: the fraction to prune, from 0 to 1, or "n:m", such as "2:4", to keep n of every m inputs.
        batches: a list or loader of typical inputs, such as 32 rows of 512 tokens. A dict is passed as
            `model(**batch)`, a tuple or list as `model(*batch)`, and anything else as `model(batch)`.
            Padding that an `attention_mask` marks does not count.
        method: how a layer is pruned. "admm" fits the mask and the kept weights to the dense model's
            outputs. "sparsegpt" is less accurate. "wanda" and "magnitude" only choose a mask.
        tune: for how many epochs each block's kept weights are then trained toward the dense model's outputs.
        budget: "uniform" prunes each layer alike. "owl" prunes less in blocks that have many outliers.
        include: the parameters to prune, as for `pruning.magnitude`. By default, the linear layers,
            convolutions and experts, without the embeddings, the output head and the experts' routers.
        exclude: the parameters to leave alone, in the same forms.
        device: where each block is worked on, such as "cuda" for a model on the host. By default, its own.
        progress: whether to show a bar with the block and the time left.

    Raises:
        ValueError: an argument is wrong, nothing is left to prune, or a weight or activation is not finite.
        TypeError: the model does not take a batch's parts, as when one of them is the labels.

    Example:
        >>> model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
        >>> model = st.prune(model, 0.75, [torch.randn(256, 16)], progress=False)
        >>> model[0].weight.nnz, type(model[2].weight).__name__  # The head stays dense.
        (256, 'Parameter')
    """
    check_options(sparsity, method=method, tune=tune, budget=budget, device=device)
    parsed = parse_sparsity(sparsity)
    if isinstance(model, DistributedModule):
        raise TypeError("prune needs the whole model: prune it before it goes into the Pipeline")
    weights = prunable_weights(model, include, exclude)
    inner, layouts = unwrapped(model), layouts_of(model)
    settings = Settings(METHODS[method], tune, _usable(device), progress)
    with evaluating(inner), own_generators(inner), without_caches(inner):
        plan = make_plan(inner, weights, layouts, batches, by_default=include is None)
        check_plan(inner, plan, layouts, parsed)
        walk = Walk(inner, plan, layouts, settings)
        sparsities: Mapping[Block, float | NOfM] = dict.fromkeys(plan.blocks, parsed)
        if budget == "owl" and isinstance(parsed, float):
            sparsities = {**sparsities, **walk.owl_sparsities(parsed)}
        try:
            walk.prune_loose_weights(parsed)
            walk.prune_blocks(sparsities)
        finally:
            with converting(inner):  # Modules above the blocks, or tied to them, learn of the packed weights.
                pass
    walk.warn()
    return model


def check_options(
    sparsity: float | str, *, method: str, tune: int, budget: str, device: torch.device | str | None
) -> None:
    """Raise if these arguments of `prune` are wrong, whatever the model."""
    parsed = parse_sparsity(sparsity)
    check_choice(method, "method", list(METHODS))
    check_count(tune, "tune, a number of epochs,", least=0)
    check_choice(budget, "budget", ("uniform", "owl"))
    if budget == "owl" and isinstance(parsed, NOfM):
        raise ValueError(
            f"budget='owl' gives each block a sparsity of its own, which \"{parsed}\" does not allow"
        )
    _usable(device)


def _usable(device: torch.device | str | None) -> torch.device | None:
    if device is None:
        return None
    try:
        probe = torch.ones(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError) as error:  # A torch that was built without CUDA asserts.
        raise ValueError(f"device {str(device)!r} cannot be used: {error}") from None
    return probe.device
