"""Finding a model's blocks, and the weights that each has to prune."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from ..layouts import Layout

_CONTAINERS = (nn.ModuleList, nn.Sequential)
# A block is looked into if a stack of its own holds this share of its parameters, as in a stage of a Swin.
_SHARE_OF_AN_INNER_STACK = 2 / 3


class Block(NamedTuple):
    """A module that is pruned in one go: a member of a stack, or a single layer outside all stacks.

    Attributes:
        stack: a number that the consecutive members of one container share. A single layer has its own.
        is_stacked: whether it is a member of a container.
    """

    name: str
    module: nn.Module
    stack: int
    is_stacked: bool


def product_layers(layouts: Mapping[int, Layout]) -> list[nn.Module]:
    """Return the layers that multiply their input by a weight."""
    return [one.layer for one in layouts.values() if one.has_inputs or isinstance(one.layer, nn.RNNBase)]


def find_blocks(model: nn.Module, layers: Sequence[nn.Module]) -> list[Block]:
    """Return the members of the model's stacks, and each of these layers that lies outside them."""
    names = {module: name for name, module in model.named_modules()}
    stacks = [stack for stack in _stacks(model) if any(_size(member) for member in stack)]
    blocks = {m: Block(names[m], m, number, True) for number, stack in enumerate(stacks) for m in stack}
    for number, layer in enumerate(layers, start=len(stacks)):
        blocks.setdefault(layer, Block(names[layer], layer, number, is_stacked=False))
    nested = {inner for module in blocks for inner in module.modules() if inner is not module}
    return [block for module, block in blocks.items() if module not in nested]


def _stacks(module: nn.Module) -> Iterator[list[nn.Module]]:
    """Yield the members of the outermost containers. A member that is mostly a stack gives its own."""
    if not isinstance(module, _CONTAINERS):
        for name, child in module.named_children():
            if name != "parametrizations":
                yield from _stacks(child)
        return
    members: list[nn.Module] = []
    for member in _members(module):
        if _is_mostly_a_stack(member):
            yield from (members, *_stacks(member))
            members = []
        else:
            members.append(member)
    yield members


def _members(container: nn.Module) -> Iterator[nn.Module]:
    """Yield a container's modules. A list among them cannot be called, so its own modules stand for it."""
    for child in container.children():
        yield from _members(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def _is_mostly_a_stack(module: nn.Module) -> bool:
    for name, inner in module.named_modules():
        if isinstance(inner, _CONTAINERS) and "expert" not in name:
            kinds = Counter((type(child), _size(child)) for child in inner.children() if _is_composite(child))
            if max(kinds.values(), default=0) > 1 and _size(inner) >= _SHARE_OF_AN_INNER_STACK * _size(
                module
            ):
                return True
    return False


def _is_composite(module: nn.Module) -> bool:
    return any(_size(child) for child in module.children())


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def weights_by_block(
    blocks: Sequence[Block],
    weights: Mapping[str, torch.Tensor],
    layouts: Mapping[int, Layout],
    users: Mapping[int, Collection[Block]],
) -> dict[Block, dict[str, torch.Tensor]]:
    """Give each weight to the first block that holds its layer.

    Blocks may share a weight that only some of them use. `users` has those, by the weight's id.
    """
    owners = {module: block for block in reversed(blocks) for module in block.module.modules()}
    shares: dict[Block, dict[str, torch.Tensor]] = {block: {} for block in blocks}
    for name, weight in weights.items():
        if (owner := owners.get(layouts[id(weight)].layer)) is not None:
            if owner not in (using := users.get(id(weight), [owner])):
                holding = (
                    b for b in blocks if b in using and any(p is weight for p in b.module.parameters())
                )
                owner = next(holding, owner)
            shares[owner][name] = weight
    return shares
