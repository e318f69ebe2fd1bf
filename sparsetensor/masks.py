"""Matching a user's masks to a model's parameters. Everything is checked before anything changes."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from .errors import MaskError
from .tensor import SparseTensor
from .tensor.geometry import compact_strides, flatten_in
from .tensor.packing import as_mask, check_packable
from .tensor.pattern import Pattern


class Target(NamedTuple):
    """A parameter, and the pattern and strides that it will be packed with."""

    name: str
    parameter: torch.Tensor
    pattern: Pattern
    stride: tuple[int, ...]


def match(model: nn.Module, masks: Mapping[str, Any]) -> list[Target]:
    """One target for each masked parameter. A tied one may be masked under any of its names."""
    if not isinstance(masks, Mapping):
        raise MaskError(
            f"the mask must be a dict from parameter names to tensors, not a {type(masks).__name__}"
        )
    parameters = dict(model.named_parameters(remove_duplicate=False))
    targets: dict[int, Target] = {}
    for name, mask in masks.items():
        if not isinstance(name, str):
            raise MaskError(f"the mask's keys must be parameter names, and one is a {type(name).__name__}")
        if name not in parameters:
            raise MaskError(f"the model has no parameter {name!r}{_suggestion(name, parameters)}")
        parameter, what = parameters[name], f"parameter {name!r}"
        _check_convertible(parameter, what)
        stride = compact_strides(parameter)
        mask = as_mask(mask, parameter.shape, what).to(parameter.device)
        target = Target(name, parameter, Pattern.from_mask(flatten_in(mask, stride)), stride)
        first = targets.setdefault(id(parameter), target)
        if first.pattern is not target.pattern:
            raise MaskError(
                f"{first.name!r} and {name!r} are one tied parameter, but their masks differ: give one mask"
            )
    return list(targets.values())


def _check_convertible(parameter: torch.Tensor, what: str) -> None:
    if nn.parameter.is_lazy(parameter):
        raise MaskError(f"{what} is lazy and has no shape yet: run one forward pass first")
    if type(parameter) not in (nn.Parameter, SparseTensor):
        raise MaskError(
            f"{what} is a {type(parameter).__name__}, and only a plain nn.Parameter can be packed"
        )
    check_packable(parameter, what)


def _suggestion(name: str, names: Collection[str]) -> str:
    if f"{name}_orig" in names:
        return ": torch.nn.utils.prune has renamed it, so call prune.remove on its module first"
    nearest = difflib.get_close_matches(name, list(names), n=1, cutoff=0.3)
    return f": did you mean {nearest[0]!r}?" if nearest else ": use the names from model.named_parameters()"
