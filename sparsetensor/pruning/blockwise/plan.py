"""Deciding which weights `prune` will prune and in what order, and raising errors before anything changes."""

import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn

from ...base import text
from ...compat.callers import users_line
from ...errors import SparsityWarning
from ...masks.matching import check_convertible
from ...model.swapping import can_change_mask_in_place, check_swappable, converting
from ..batches import map_tensors
from ..layouts import Kind, WeightLayout, layouts_of
from ..sparsities import NOfM
from . import spared
from .blocks import Block, find_blocks, product_layers, weights_by_block
from .regrouping import first_tokens, regrouped, unpadded_batches
from .replay import can_replay
from .survey import Survey, survey

_BY_DEFAULT = "by default, prune selects linear layers, convolutions and experts, but no output layer"


class PruningPlan(NamedTuple):
    """The work to do.

    Attributes:
        blocks: the blocks in running order, up to the last pruned one, each with its weights to prune.
        outside_blocks: the weights to prune that belong to no block. They are pruned by magnitude.
        unreached: the names of weights in blocks that no batch reaches.
        batches: the regrouped calibration batches.
        is_regular: whether each block runs once per forward pass, and always in the same order.
        can_replay: whether a `Replay` finds the blocks' arguments.
        output_dtypes: the dtypes of each block's output tensors.
        layouts: the layout of each of the model's parameters, by its id.
    """

    blocks: dict[Block, dict[str, torch.Tensor]]
    outside_blocks: dict[str, torch.Tensor]
    unreached: list[str]
    batches: list[object]
    is_regular: bool
    can_replay: bool
    output_dtypes: dict[Block, list[torch.dtype]]
    layouts: dict[int, WeightLayout]

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """All the weights to prune, by name."""
        return self.outside_blocks | {name: w for own in self.blocks.values() for name, w in own.items()}


def make_plan(
    model: nn.Module,
    weights: dict[str, torch.Tensor],
    given_batches: Iterable[object],
    *,
    by_default: bool,
    is_offloaded: bool,
) -> PruningPlan:
    """Plan to prune these weights. With `by_default`, leave out the layers that `spared.py` keeps dense.

    Planning runs the whole model three times. If the model `is_offloaded`, and so stays on the CPU, those
    runs use only a few tokens.
    """
    for name, weight in weights.items():
        check_convertible(weight, f"parameter {name!r}")
    layouts = layouts_of(model)
    # Use all layers, including excluded ones, because the head is recognized by its position.
    layers = product_layers(layouts)
    blocks = find_blocks(model, layers)
    counterparts, head = spared.counterparts_of(blocks, layouts), spared.vocabulary_head(model)
    constants = spared.constant_layers(model, layouts, counterparts)
    candidates = spared.default_weights(model, weights, layouts) if by_default else weights
    wanted = {block for block, own in weights_by_block(blocks, candidates, layouts, {}).items() if own}

    def ends_before(block: Block, called: Collection[Block]) -> bool:
        """Stop before the head if possible, since its logits can take more memory than the whole model."""
        return block.module is head and (by_default or wanted.issubset(called))

    def run(batches: list[object]) -> Survey:
        inputs = [first_tokens(model, batch) for batch in batches] if is_offloaded else batches
        return survey(model, blocks, set(layers) - constants, inputs, ends_before)

    batches, trial = _surveyed(unpadded_batches(model, given_batches), run)
    if by_default and len(layers) > 1:
        dense = constants | spared.output_layers(trial.last_layers, counterparts)
        candidates = {name: w for name, w in candidates.items() if layouts[id(w)].layer not in dense}
    by_block = weights_by_block([*trial.blocks, *blocks], candidates, layouts, trial.users)
    selected = set(spared.without_the_ends(trial.blocks, layouts) if by_default else trial.blocks)
    # A member of a stack has to run even if it has nothing to prune, since later blocks need its output.
    order = [block for block in trial.blocks if block.is_stacked or (block in selected and by_block[block])]
    planned = {block: by_block[block] if block in selected else {} for block in order}
    while order and not planned[order[-1]]:
        del planned[order.pop()]
    unreached = [name for block in blocks if block not in trial.blocks for name in by_block[block]]
    owned = {name for own in by_block.values() for name in own}
    outside_blocks = {name: weight for name, weight in candidates.items() if name not in owned}
    # The sizes of the matrices that stay dense since their inputs cannot be watched, such as an RNN's.
    passed_over = {
        name: w.numel()
        for name, w in weights.items()
        if by_default and layouts[id(w)].kind is Kind.OTHER_MATRIX
    }
    advice = f"Name others in include{', such as ' * bool(passed_over)}{text.some_names(list(passed_over))}"
    if experts := [name for name in passed_over if ".experts." in name]:
        raise ValueError(
            f"the experts {text.some_names(experts, 3)} are stored in a form whose inputs cannot be watched. "
            "Name them in exclude to leave them dense, or in include to prune them by magnitude"
        )
    if not (planned or outside_blocks):
        raise ValueError(
            f"no batch reaches the layers to prune, such as {unreached[0]!r}"
            if unreached
            else f"there is nothing to prune: {_BY_DEFAULT}. {advice}"
        )
    if sum(passed_over.values()) > sum(w.numel() for own in planned.values() for w in own.values()):
        message = f"most of the model's matrices stay dense: {_BY_DEFAULT}. {advice}"
        warnings.warn(message, SparsityWarning, stacklevel=users_line().stack_level)
    replays = bool(order) and trial.is_regular and can_replay(model, order, trial.batch)
    return PruningPlan(
        planned, outside_blocks, unreached, batches, trial.is_regular, replays, trial.output_dtypes, layouts
    )


def check_plan(model: nn.Module, plan: PruningPlan, sparsity: float | NOfM) -> None:
    """Raise, before any change, the errors that would otherwise stop the pruning halfway."""
    weights = plan.weights
    for name, weight in weights.items():
        if isinstance(sparsity, NOfM):
            sparsity.check_fits(name, weight.shape[plan.layouts[id(weight)].input_dim])
        if not weight.detach().isfinite().all():
            raise ValueError(f"parameter {name!r} holds NaN or infinity, so it cannot be pruned")
    with converting(model):
        check_swappable((name, w) for name, w in weights.items() if not can_change_mask_in_place(w))


def _surveyed(given: list[object], run: Callable[[list[object]], Survey]) -> tuple[list[object], Survey]:
    """Make the trial run on regrouped batches or, if the model rejects those, on the given ones."""
    batches = regrouped(given)
    with suppress(RuntimeError, ValueError, IndexError, AssertionError):
        return batches, run(batches)
    try:
        return given, run(given)  # Dimension 0 does not count examples here, as in a graph.
    except Exception as error:
        shapes = map_tensors(lambda tensor: list(tensor.shape), given[0])
        error.add_note(
            f"The model does not take the batches, the first of the shapes {shapes}. Dimension 0 should "
            "count examples."
        )
        raise
