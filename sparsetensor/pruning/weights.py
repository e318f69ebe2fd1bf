"""Which of a model's parameters a method prunes."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import nn

from ..base.names import NameIndex, without_wrappers
from ..masks.live import live_masks
from ..model import sharded
from ..model.distributed_module import DistributedModule
from ..model.swapping import check_model
from ..tensor.checks import check_packable

_Selector = str | type[nn.Module] | nn.Module
Selectors = _Selector | Iterable[_Selector] | None


def prunable_weights(
    model: nn.Module, include: Selectors, exclude: Selectors, *, min_dims: int = 2
) -> dict[str, torch.Tensor]:
    """Return, by name, the floating-point parameters of `min_dims` or more dimensions that are selected.

    A tied parameter is included, or excluded, if any of its names is.
    """
    check_model(model)
    sharded.refuse_if_sharded(model, "prune it first")
    if (live := next(live_masks(model), None)) is not None:
        raise ValueError(
            f"PyTorch's pruning is still masking {live.name!r}: call sparsetensor.sparsify(model) first"
        )
    included = None if include is None else _selected_ids(model, include, "include")
    excluded = set() if exclude is None else _selected_ids(model, exclude, "exclude")
    weights: dict[str, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        if id(parameter) in excluded or (included is not None and id(parameter) not in included):
            continue
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"parameter {name!r} is lazy and has no values yet: run one forward pass first")
        if parameter.dim() >= min_dims and parameter.is_floating_point():
            check_packable(parameter, f"parameter {name!r}")
            weights[name] = parameter
    if not weights and not isinstance(model, DistributedModule):
        among = "" if include is None and exclude is None else " among those that include and exclude leave"
        raise ValueError(
            f"the model has no floating-point parameter of two or more dimensions to prune{among}"
        )
    return weights


def _selected_ids(model: nn.Module, selectors: object, argument: str) -> set[int]:
    """Return the ids of the parameters that the selectors cover. Errors call them `argument`."""
    if isinstance(selectors, str | type | nn.Module) or not isinstance(selectors, Iterable):
        selectors = [selectors]
    modules = dict(model.named_modules(remove_duplicate=False))
    named: dict[str, nn.Module | torch.Tensor] = dict(modules)
    named.update(model.named_parameters(remove_duplicate=False))
    chosen: set[int] = set()
    for selector in selectors:
        if isinstance(selector, str):
            found = [one for name, one in named.items() if _matches(name, selector)]
            if not _found_anywhere(model, bool(found)):
                advice = NameIndex(named).suggestion(selector)
                raise ValueError(f"{argument} names {selector!r}, which the model lacks{advice}")
        elif isinstance(selector, type) and issubclass(selector, nn.Module):
            found = [module for module in modules.values() if isinstance(module, selector)]
        elif isinstance(selector, nn.Module) and _found_anywhere(model, selector in modules.values()):
            found = [selector]
        else:
            raise TypeError(
                f"{argument} takes names, module types and modules of the model, not {selector!r}"
            )
        for one in found:
            chosen.update(map(id, one.parameters() if isinstance(one, nn.Module) else [one]))
    return chosen


def _found_anywhere(model: nn.Module, found_here: bool) -> bool:
    """Return whether any rank found a selector's match. A pipeline's rank sees only its own stage."""
    return model._on_any_rank(found_here) if isinstance(model, DistributedModule) else found_here


def _matches(name: str, glob: str) -> bool:
    """Return whether the shell pattern matches the whole name or its last parts, with or without wrappers."""
    forms = name, without_wrappers(name)
    return any(fnmatchcase(form, glob) or fnmatchcase(form, f"*.{glob}") for form in forms)


def ids_of_transposed_weights(model: nn.Module) -> set[int]:
    """Return the ids of the weights whose inputs lie along dimension 0, and their outputs along 1."""
    transposed = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    return {id(m.weight) for m in model.modules() if isinstance(m, transposed) or is_huggingface_conv1d(m)}


def is_huggingface_conv1d(module: nn.Module) -> bool:
    """Recognise Hugging Face's `Conv1D`, a linear layer with a transposed weight, without importing it."""
    return any(base.__name__ == "Conv1D" for base in type(module).__mro__) and hasattr(module, "weight")
