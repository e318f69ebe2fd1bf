"""Matching masks to a model's parameters, or finding them in the model."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..base.names import AmbiguousName, NameIndex
from ..errors import MaskError
from ..tensor import SparseTensor
from ..tensor.checks import as_mask, check_mask_shape, check_packable
from ..tensor.geometry import compact_strides, flatten_in
from ..tensor.pattern import Pattern
from .forms import DeferredMask, Masks, keyed_masks
from .live import LiveMask, live_masks
from .zeros import looks_pruned

# How prune, torch.ao's parametrization and its sparsifiers name the mask of a parameter.
_MASK_KEY = re.compile(r"(.*)_mask|(.*\.|)parametrizations\.(\w+)\.0\.mask|(.*)\.mask")


class Target(NamedTuple):
    """A parameter to pack, with its pattern, its strides, and any PyTorch pruning that packing replaces."""

    name: str
    parameter: torch.Tensor
    pattern: Pattern
    stride: tuple[int, ...]
    live: list[LiveMask]

    def weight(self) -> torch.Tensor:
        """Return the weight as the model computes with it now: the parameter under its live masks."""
        weight = self.parameter
        for live in self.live:
            weight = torch.where(_kept_by(live), weight.to_dense(), 0)
        return weight


class _NamedMask(NamedTuple):
    """An unchecked mask, the key that it was given under, and the name of the parameter that it masks."""

    key: str
    name: str
    mask: object


def match(
    model: nn.Module,
    masks: Masks | None,
    stand_ins: Mapping[str, torch.Tensor],
    gather: Callable[[Any], object],
) -> list[Target]:
    """Return one target for each masked parameter. If `masks` is None, find the masks in the model.

    A tied parameter may be masked under any of its names. `stand_ins` has a tensor of the right shape and
    device for each parameter that this rank does not hold whole, by name. It becomes the target's parameter.
    `gather` returns the whole of a mask that may be sharded.

    Raises:
        MaskError: a name, shape or value is wrong, or a parameter cannot be packed.
    """
    parameters: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    parameters.update(stand_ins)
    live: dict[int, list[LiveMask]] = defaultdict(list)
    for one in live_masks(model):
        live[id(one.parameter)].append(one)
        parameters[one.name] = one.parameter
    named_masks = (
        _masks_in_model(model, live) if masks is None else _masks_from_user(model, parameters, masks)
    )
    targets: dict[int, Target] = {}
    first_keys: dict[int, str] = {}
    for key, name, mask in named_masks:
        parameter, what = parameters[name], f"parameter {name!r}"
        check_convertible(parameter, what)
        if isinstance(mask, DeferredMask):
            check_mask_shape(mask.tensor.shape, parameter.shape, what)
            mask = mask.tensor.mask()
        stride, replaced = compact_strides(parameter), live[id(parameter)]
        mask = as_mask(gather(mask), parameter.shape, what).to(parameter.device)
        pattern = Pattern.from_mask(flatten_in(mask, stride))
        target = Target(replaced[0].name if replaced else name, parameter, pattern, stride, replaced)
        first_key = first_keys.setdefault(id(parameter), key)
        if targets.setdefault(id(parameter), target).pattern is not pattern:
            raise MaskError(
                f"{first_key!r} and {key!r} are one tied parameter, but their masks differ: give one mask"
            )
    return list(targets.values())


def check_convertible(parameter: torch.Tensor, what: str) -> None:
    """Raise a MaskError unless the parameter can be packed. `what` names the parameter in the message."""
    _check_has_values(parameter, what)
    if type(parameter) not in (nn.Parameter, SparseTensor):
        raise MaskError(
            f"{what} is a {type(parameter).__name__}, and only a plain nn.Parameter can be packed: "
            "call sparsify before quantizing the model"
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
    """Return a live mask as a checked bool tensor, on its parameter's device."""
    if live.obstacle is not None:
        raise MaskError(f"parameter {live.name!r} {live.obstacle}")
    return as_mask(live.mask, live.parameter.shape, f"parameter {live.name!r}").to(live.parameter.device)


def _masks_in_model(model: nn.Module, live: dict[int, list[LiveMask]]) -> Iterator[_NamedMask]:
    """Yield the masks of a model that is pruned already: its live masks, or else its weights' nonzeros."""
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    padding_rows = {id(module.weight): module.padding_idx for module in embeddings}
    for name, parameter in model.named_parameters():
        _check_has_values(parameter, f"parameter {name!r}")
        for one in live[id(parameter)]:
            packed_mask = parameter.mask() if isinstance(parameter, SparseTensor) else True
            yield _NamedMask(key=one.name, name=one.name, mask=_kept_by(one) & packed_mask)
        if not live[id(parameter)] and looks_pruned(parameter, padding_rows.get(id(parameter))):
            yield _NamedMask(key=name, name=name, mask=parameter != 0)


def _masks_from_user(
    model: nn.Module, parameters: Mapping[str, torch.Tensor], masks: Masks
) -> Iterator[_NamedMask]:
    """Yield the user's masks. A key may name a parameter, its module, or the buffer that held its mask."""
    keyed = keyed_masks(masks)
    names, buffers = NameIndex(parameters), NameIndex(dict(model.named_buffers(remove_duplicate=False)))
    try:
        direct = {key: names.find(key, f"{key}.weight".lstrip(".")) for key in keyed}
        masked = {key: names.find(_masked_by(key)) for key, name in direct.items() if name is None}
        for key, mask in keyed.items():
            if name := direct[key] or masked[key]:
                yield _NamedMask(key, name, mask)
            elif not buffers.find(key):
                advice = names.suggestion(key) or ": use the names from model.named_parameters()"
                raise MaskError(f"the model has no parameter {key!r}{advice}")
            elif not any(masked.values()):  # Other buffers are ignored if any key is a mask's buffer.
                raise MaskError(
                    f"{key!r} is a buffer of the model, not a parameter. If it is a pruning mask, give it "
                    "under the name of the parameter that it prunes"
                )
    except AmbiguousName as error:
        raise MaskError(str(error)) from None


def _masked_by(key: str) -> str:
    """Return the name of the parameter whose mask is stored under this key, or else the key itself."""
    found = _MASK_KEY.fullmatch(key)
    return "".join(found.groups("")) if found else key
