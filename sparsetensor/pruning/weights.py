"""Which of a model's parameters a method prunes."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ..base.names import Names, bare
from ..masks.live import live_masks
from ..model import sharded
from ..model.distributed_module import DistributedModule
from ..model.swapping import check_model
from ..tensor.packing import check_packable

_Selector = str | type[nn.Module] | nn.Module
Selectors = _Selector | Iterable[_Selector] | None


def prunable(
    model: nn.Module,
    include: Selectors,
    exclude: Selectors,
    eligible: Callable[[Any], bool] = lambda p: p.dim() > 1,
) -> dict[str, torch.Tensor]:
    """The eligible floating-point parameters that are selected. A tied one is, if any of its names is."""
    check_model(model)
    sharded.refuse(model, "prune it first")
    if (live := next(live_masks(model), None)) is not None:
        raise ValueError(
            f"PyTorch's pruning is still masking {live.name!r}: call sparsetensor.sparsify(model) first"
        )
    included = None if include is None else _selected(model, include, "include")
    excluded = set() if exclude is None else _selected(model, exclude, "exclude")
    weights: dict[str, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        if id(parameter) in excluded or (included is not None and id(parameter) not in included):
            continue
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"parameter {name!r} is lazy and has no values yet: run one forward pass first")
        if eligible(parameter) and parameter.is_floating_point():
            check_packable(parameter, f"parameter {name!r}")
            weights[name] = parameter
    if not weights and not isinstance(model, DistributedModule):
        among = "" if include is None and exclude is None else " among those that include and exclude leave"
        raise ValueError(
            f"the model has no floating-point parameter of two or more dimensions to prune{among}"
        )
    return weights


def _selected(model: nn.Module, selectors: Any, argument: str) -> set[int]:
    if isinstance(selectors, str | type | nn.Module) or not isinstance(selectors, Iterable):
        selectors = [selectors]
    modules = dict(model.named_modules(remove_duplicate=False))
    named: dict[str, Any] = {**modules, **dict(model.named_parameters(remove_duplicate=False))}
    chosen: set[int] = set()
    for selector in selectors:
        if isinstance(selector, str):
            found = [one for name, one in named.items() if _fits(name, selector)]
            if not _exists(model, bool(found)):
                raise ValueError(
                    f"{argument} names {selector!r}, which the model lacks{Names(named).suggestion(selector)}"
                )
        elif isinstance(selector, type) and issubclass(selector, nn.Module):
            found = [module for module in modules.values() if isinstance(module, selector)]
        elif isinstance(selector, nn.Module) and _exists(model, selector in modules.values()):
            found = [selector]
        else:
            raise TypeError(
                f"{argument} takes names, module types and modules of the model, not {selector!r}"
            )
        for one in found:
            chosen.update(map(id, one.parameters() if isinstance(one, nn.Module) else [one]))
    return chosen


def _exists(model: nn.Module, here: bool) -> bool:
    """What a pipeline's rank lacks may be in another stage."""
    return model._on_any_rank(here) if isinstance(model, DistributedModule) else here


def _fits(name: str, pattern: str) -> bool:
    """The whole name or its last parts, with or without wrappers."""
    return any(fnmatchcase(form, whole) for form in (name, bare(name)) for whole in (pattern, f"*.{pattern}"))


def input_major(model: nn.Module) -> set[int]:
    """The weights whose inputs lie along dimension 0, not 1. Hugging Face's Conv1D is a linear layer."""
    transposed = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    return {id(m.weight) for m in model.modules() if isinstance(m, transposed) or is_conv1d(m)}


def is_conv1d(module: nn.Module) -> bool:
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "weight")
