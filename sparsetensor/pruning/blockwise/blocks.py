"""Finding a model's blocks, and the weights to prune in each block.

A stack is an `nn.ModuleList` or `nn.Sequential`, and the blocks are the members of the model's outermost
stacks. A member that consists mostly of another stack, such as a Swin stage, is split into that stack's
members. Any other layer is a block of its own.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ...model.stacks import find_stacks
from ..layouts import WeightLayout


class Block(NamedTuple):
    """A module that is pruned in one go: a member of a stack, or a single layer outside all stacks.

    Attributes:
        stack: a number that consecutive members of one container share. A single layer gets a unique number.
        is_stacked: whether it is a member of a container.
    """

    name: str
    module: nn.Module
    stack: int
    is_stacked: bool


def product_layers(layouts: Mapping[int, WeightLayout]) -> list[nn.Module]:
    """Return the layers that multiply their input by a weight."""
    return [one.layer for one in layouts.values() if one.has_inputs or isinstance(one.layer, nn.RNNBase)]


def find_blocks(model: nn.Module, layers: Sequence[nn.Module]) -> list[Block]:
    """Return the members of the model's stacks, and each of these layers that lies outside them."""
    names = {module: name for name, module in model.named_modules()}
    stacks = find_stacks(model, inner=True)
    blocks = {m: Block(names[m], m, number, True) for number, stack in enumerate(stacks) for m in stack}
    for number, layer in enumerate(layers, start=len(stacks)):
        blocks.setdefault(layer, Block(names[layer], layer, number, is_stacked=False))
    nested = {inner for module in blocks for inner in module.modules() if inner is not module}
    return [block for module, block in blocks.items() if module not in nested]


def weights_by_block(
    blocks: Sequence[Block],
    weights: Mapping[str, torch.Tensor],
    layouts: Mapping[int, WeightLayout],
    users: Mapping[int, Collection[Block]],
) -> dict[Block, dict[str, torch.Tensor]]:
    """Assign each weight to the first block that contains its layer.

    Several blocks may share a weight that only some of them use, and the weight is then assigned to one that
    uses it. `users` maps a weight's id to the blocks that use it.
    """
    owners = {module: block for block in reversed(blocks) for module in block.module.modules()}
    by_block: dict[Block, dict[str, torch.Tensor]] = {block: {} for block in blocks}
    for name, weight in weights.items():
        if (owner := owners.get(layouts[id(weight)].layer)) is not None:
            if owner not in (using := users.get(id(weight), [owner])):
                holding = (
                    b for b in blocks if b in using and any(p is weight for p in b.module.parameters())
                )
                owner = next(holding, owner)
            by_block[owner][name] = weight
    return by_block
