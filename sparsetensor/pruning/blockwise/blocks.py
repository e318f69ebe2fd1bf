"""Finding a model's blocks, the order in which they run, and the weights that each has to prune."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from ...compat.torch_private import tensors_in_tree
from ..batches import call_model
from ..layouts import CONVOLUTIONS, Layout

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


class Survey(NamedTuple):
    """What running the model has shown.

    Attributes:
        blocks: those that ran, in the order of their first calls.
        is_regular: whether each runs once, and in one order.
        piece: the piece that reaches the most of them.
        output_dtypes: those of the tensors that each returns.
    """

    blocks: list[Block]
    is_regular: bool
    piece: object
    output_dtypes: dict[Block, list[torch.dtype]]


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


def survey(model: nn.Module, blocks: Sequence[Block], pieces: Sequence[object]) -> Survey:
    """Run pieces through the model until every block has been reached, or none is left."""
    calls: list[Block] = []
    reached: dict[Block, None] = {}
    longest, piece_of_longest = list[Block](), pieces[0]
    dtypes: dict[Block, list[torch.dtype]] = {}

    def note(block: Block, module: nn.Module, args: object, output: object) -> None:
        calls.append(block)
        dtypes[block] = [tensor.dtype for tensor in tensors_in_tree(output)]

    with ExitStack() as stack:
        for block in blocks:
            stack.callback(block.module.register_forward_hook(partial(note, block)).remove)
        for piece in pieces:
            call_model(model, piece)
            reached.update(dict.fromkeys(calls))
            if len(calls) > len(longest):
                longest, piece_of_longest = calls.copy(), piece
            calls.clear()
            if len(reached) == len(blocks):
                break
    # An activation that a container holds several times is no block, and simply runs where it stands.
    shared = {block for block, count in Counter(longest).items() if count > 1 and not _size(block.module)}
    longest = [block for block in longest if block not in shared]
    ordered = [block for block in dict.fromkeys([*longest, *reached]) if block not in shared]
    return Survey(ordered, is_regular=ordered == longest, piece=piece_of_longest, output_dtypes=dtypes)


def weights_by_block(
    blocks: Sequence[Block], weights: Mapping[str, torch.Tensor], layouts: Mapping[int, Layout]
) -> dict[Block, dict[str, torch.Tensor]]:
    """Give each weight to the first block that holds its layer."""
    owners = {module: block for block in reversed(blocks) for module in block.module.modules()}
    shares: dict[Block, dict[str, torch.Tensor]] = {block: {} for block in blocks}
    for name, weight in weights.items():
        if (owner := owners.get(layouts[id(weight)].layer)) is not None:
            shares[owner][name] = weight
    return shares


def default_weights(
    model: nn.Module, weights: Mapping[str, torch.Tensor], layouts: Mapping[int, Layout]
) -> dict[str, torch.Tensor]:
    """Return those of the weights that multiply an input, without what is small and easily harmed.

    Such are a head that is tied to an embedding, a router among experts, and a depthwise convolution.
    """
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    spared = {id(parameter) for embedding in embeddings for parameter in embedding.parameters()}
    for module in model.modules():
        children = dict(module.named_children())
        if any("experts" in name for name in children):
            routers = [child for name, child in children.items() if name.endswith(("gate", "router"))]
            spared.update(id(parameter) for router in routers for parameter in router.parameters())
        if isinstance(module, CONVOLUTIONS) and module.groups == module.in_channels > 1:
            spared.update(map(id, module.parameters()))
    return {name: w for name, w in weights.items() if layouts[id(w)].has_inputs and id(w) not in spared}


def without_the_ends(blocks: Sequence[Block], layouts: Mapping[int, Layout]) -> list[Block]:
    """Return these blocks, which are in running order, without the model's way in and its head.

    Those are the layers before the first and after the last block of several layers. In a model that has no
    such block, only the last layer is left out.
    """
    layers = set(product_layers(layouts))
    counts = [sum(module in layers for module in block.module.modules()) for block in blocks]
    inner = [n for n, block in enumerate(blocks) if block.is_stacked and counts[n] > 1]
    if inner:
        kinds = {(blocks[n].stack, type(blocks[n].module)) for n in inner}
        inner = [
            n for n, block in enumerate(blocks) if (block.stack, type(block.module)) in kinds and counts[n]
        ]
        return list(blocks[inner[0] : inner[-1] + 1])
    weighted = [n for n, count in enumerate(counts) if count]
    return list(blocks[: weighted[-1]] if len(weighted) > 1 else blocks)
