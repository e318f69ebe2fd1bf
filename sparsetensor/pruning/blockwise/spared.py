"""The layers that `prune` leaves dense by default, because they are small and pruning them does much harm."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import nn

from ...tensor import SparseTensor
from ..layouts import CONVOLUTIONS, WeightLayout
from .blocks import Block, product_layers

# Maps a layer to its counterparts: the layers of the same name and shape in all blocks of the same class.
Counterparts = Mapping[nn.Module, Sequence[nn.Module]]


def default_weights(
    model: nn.Module, weights: Mapping[str, torch.Tensor], layouts: Mapping[int, WeightLayout]
) -> dict[str, torch.Tensor]:
    """Return the weights that multiply an input, without heads, routers and depthwise convolutions."""
    spared: list[nn.Module] = []
    for module in model.modules():
        is_depthwise = isinstance(module, CONVOLUTIONS) and module.groups == module.in_channels > 1
        if is_depthwise or isinstance(module, nn.Embedding | nn.EmbeddingBag):
            spared.append(module)
        spared += _routers_in(module)
        # A language model inside another, as BLT's patcher is, has a head that feeds other layers.
        spared += [child for name, child in module.named_children() if name == "lm_head"]
    ids = {id(parameter) for module in spared for parameter in module.parameters()}
    return {name: w for name, w in weights.items() if layouts[id(w)].has_inputs and id(w) not in ids}


def _routers_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the children that choose among experts, by their names and their classes' names."""
    words = {child: (name.lower(), type(child).__name__.lower()) for name, child in module.named_children()}
    experts = [child for child, names in words.items() if any("experts" in name for name in names)]
    for child, names in words.items():
        endings = ("router", "gate", "gating") if experts else ("router",)
        if child not in experts and any(name.endswith(endings) for name in names):
            yield child


def counterparts_of(blocks: Sequence[Block], layouts: Mapping[int, WeightLayout]) -> Counterparts:
    """Return the counterparts of each layer that is inside a block. A layer without any is left out."""
    layers, places = set(product_layers(layouts)), defaultdict[object, list[nn.Module]](list)
    for block in blocks:
        for name, layer in block.module.named_modules():
            if name and layer in layers:
                shapes = tuple(parameter.shape for parameter in layer.parameters())
                places[type(block.module), name, shapes].append(layer)
    return {layer: alike for alike in places.values() if len(alike) > 1 for layer in alike}


def constant_layers(
    model: nn.Module, layouts: Mapping[int, WeightLayout], counterparts: Counterparts
) -> set[nn.Module]:
    """Return the layers whose weights are fixed constants and not learned, such as a detector's box decoder.

    Such a weight holds only whole numbers, or it is frozen in a trainable model and has no counterpart.
    """
    weights = [p for p in model.parameters() if id(p) in layouts and layouts[id(p)].has_inputs]
    is_trainable = 2 * sum(w.numel() for w in weights if w.requires_grad) > sum(w.numel() for w in weights)
    return {
        layouts[id(weight)].layer
        for weight in weights
        if _holds_whole_numbers(weight)
        or (is_trainable and not weight.requires_grad and layouts[id(weight)].layer not in counterparts)
    }


def _holds_whole_numbers(weight: torch.Tensor) -> bool:
    return not isinstance(weight, SparseTensor) and not weight.frac().any() and bool(weight.any())


def output_layers(last: Collection[nn.Module], counterparts: Counterparts) -> set[nn.Module]:
    """Return the output layers among `last`, which are the layers that feed no other layer.

    A layer whose counterparts do feed other layers is only the end of a backbone, and is not an output layer.
    """
    return {layer for layer in last if all(other in last for other in counterparts.get(layer, ()))}


def vocabulary_head(model: nn.Module) -> nn.Module | None:
    """Return a language model's head: the one that it declares, or a last layer as wide as its vocabulary."""
    if isinstance(declared := getattr(model, "get_output_embeddings", lambda: None)(), nn.Module):
        return declared
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    sizes = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    return layers[-1] if layers and layers[-1].out_features in sizes else None


def without_the_ends(blocks: Sequence[Block], layouts: Mapping[int, WeightLayout]) -> list[Block]:
    """Return these blocks, which are in running order, without the model's input layers and its head.

    This drops the layers before the first and after the last multi-layer block. In a model without a
    multi-layer block, it drops only the last layer.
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
