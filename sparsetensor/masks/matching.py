"""Matching masks to a model's parameters, or finding them in the model."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..base.names import AmbiguousName, Names
from ..errors import MaskError
from ..tensor import SparseTensor
from ..tensor.geometry import compact_strides, flatten_in
from ..tensor.packing import as_mask, check_mask_shape, check_packable
from ..tensor.pattern import Pattern
from .forms import MaskOf, Masks, keyed_masks
from .live import LiveMask, live_masks
from .zeros import looks_pruned

# How prune, torch.ao's parametrization and its sparsifiers name the mask of a parameter.
_MASK_OF = re.compile(r"(.*)_mask|(.*\.|)parametrizations\.(\w+)\.0\.mask|(.*)\.mask")


class Target(NamedTuple):
    """A parameter, the pattern and strides that it will be packed with, and the pruning they replace."""

    name: str
    parameter: torch.Tensor
    pattern: Pattern
    stride: tuple[int, ...]
    live: list[LiveMask]

    def weight(self) -> torch.Tensor:
        """As the model computes with it."""
        weight = self.parameter
        for live in self.live:
            weight = torch.where(_kept_by(live), weight.to_dense(), 0)
        return weight


def match(model: nn.Module, masks: Masks | None) -> list[Target]:
    """One target for each masked parameter. A tied one may be masked under any of its names."""
    parameters: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    live: dict[int, list[LiveMask]] = defaultdict(list)
    for one in live_masks(model):
        live[id(one.parameter)].append(one)
        parameters[one.name] = one.parameter
    given = _found(model, live) if masks is None else _given(model, parameters, masks)
    targets: dict[int, tuple[str, Target]] = {}
    for key, name, mask in given:
        parameter, what = parameters[name], f"parameter {name!r}"
        _check_convertible(parameter, what)
        if isinstance(mask, MaskOf):
            check_mask_shape(mask.tensor.shape, parameter.shape, what)
            mask = mask.tensor.mask()
        stride, replaced = compact_strides(parameter), live[id(parameter)]
        mask = as_mask(mask, parameter.shape, what).to(parameter.device)
        pattern = Pattern.from_mask(flatten_in(mask, stride))
        target = Target(replaced[0].name if replaced else name, parameter, pattern, stride, replaced)
        first_key, first = targets.setdefault(id(parameter), (key, target))
        if first.pattern is not pattern:
            raise MaskError(
                f"{first_key!r} and {key!r} are one tied parameter, but their masks differ: give one mask"
            )
    return [target for _, target in targets.values()]


def _check_convertible(parameter: torch.Tensor, what: str) -> None:
    _check_has_values(parameter, what)
    if type(parameter) not in (nn.Parameter, SparseTensor):
        raise MaskError(
            f"{what} is a {type(parameter).__name__}, and only a plain nn.Parameter can be packed: "
            "call sparsify before sharding or quantizing the model"
        )
    check_packable(parameter, what)


def _check_has_values(parameter: torch.Tensor, what: str) -> None:
    if nn.parameter.is_lazy(parameter):
        raise MaskError(f"{what} is lazy and has no shape yet: run one forward pass first")
    if parameter.is_meta:
        raise MaskError(
            f"{what} is on the meta device, so it has no values to pack: load its weights first, or fill the "
            "model from a packed checkpoint with sparsetensor.load(model, path)"
        )


def _kept_by(live: LiveMask) -> torch.Tensor:
    live.check()
    return as_mask(live.mask, live.parameter.shape, f"parameter {live.name!r}").to(live.parameter.device)


def _found(model: nn.Module, live: dict[int, list[LiveMask]]) -> Iterator[tuple[str, str, Any]]:
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    padding_rows = {id(module.weight): module.padding_idx for module in embeddings}
    for name, parameter in model.named_parameters():
        _check_has_values(parameter, f"parameter {name!r}")
        for one in live[id(parameter)]:
            packed_mask = parameter.mask() if isinstance(parameter, SparseTensor) else True
            yield one.name, one.name, _kept_by(one) & packed_mask
        if not live[id(parameter)] and looks_pruned(parameter, padding_rows.get(id(parameter))):
            yield name, name, parameter != 0


def _given(model: nn.Module, parameters: dict[str, Any], masks: Masks) -> Iterator[tuple[str, str, Any]]:
    """Each key, the parameter that it names, and its mask."""
    keyed = keyed_masks(masks)
    names, buffers = Names(parameters), Names(dict(model.named_buffers(remove_duplicate=False)))
    try:
        direct = {key: names.find(key, f"{key}.weight".lstrip(".")) for key in keyed}
        masked = {key: names.find(_masked_by(key)) for key, name in direct.items() if name is None}
        for key, mask in keyed.items():
            if name := direct[key] or masked[key]:
                yield key, name, mask
            elif not buffers.find(key):
                advice = names.suggestion(key) or ": use the names from model.named_parameters()"
                raise MaskError(f"the model has no parameter {key!r}{advice}")
            elif not any(masked.values()):  # Among the buffers of a pruned model, it is just another.
                raise MaskError(
                    f"{key!r} is a buffer of the model, not a parameter. If it is a pruning mask, give it "
                    "under the name of the parameter that it prunes"
                )
    except AmbiguousName as error:
        raise MaskError(str(error)) from None


def _masked_by(key: str) -> str:
    found = _MASK_OF.fullmatch(key)
    return "".join(found.groups("")) if found else key
