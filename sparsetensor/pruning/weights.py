"""Selecting the parameters to prune, from the `include` and `exclude` arguments of the pruning methods."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

import torch
from torch import nn

from ..base.names import NameIndex, without_wrappers
from ..masks.live import live_masks
from ..model import sharded
from ..model.distributed_module import DistributedModule
from ..model.swapping import check_model
from ..tensor import SparseTensor
from ..tensor.checks import check_packable
from .layouts import Kind, layouts_of

_Selector = str | type[nn.Module] | nn.Module
Selectors = _Selector | Iterable[_Selector] | None


def prunable_weights(model: nn.Module, include: Selectors, exclude: Selectors) -> dict[str, torch.Tensor]:
    """Return, by name, the selected weight matrices and embeddings, and any selected packed parameter.

    If a selector in `include` matches no weight matrix or embedding, the other parameters that it matches are
    returned too, provided that they have two or more dimensions. So a gain or an adapter is pruned only on
    request.
    """
    include = reusable(include)
    selected = selected_parameters(model, include, exclude)
    layouts = layouts_of(model)
    matrices = {key for key, layout in layouts.items() if layout.kind is not Kind.NO_MATRIX}
    allowed = set(matrices)
    for covered in _covered_ids(model, include, "include"):
        if not covered & matrices:
            allowed |= covered
    weights = {
        name: parameter
        for name, parameter in selected.items()
        if parameter.dim() >= 2 and (id(parameter) in allowed or isinstance(parameter, SparseTensor))
    }
    for name, weight in weights.items():
        check_packable(weight, f"parameter {name!r}")
    if not weights and not isinstance(model, DistributedModule):
        among = "" if include is None and exclude is None else " among those that include and exclude leave"
        raise ValueError(
            f"the model has no floating-point parameter of two or more dimensions to prune{among}. Gains, "
            "position tables and adapters count only if include names them"
        )
    return weights


def selected_parameters(model: nn.Module, include: Selectors, exclude: Selectors) -> dict[str, torch.Tensor]:
    """Return, by name, the floating-point parameters of any shape that `include` and `exclude` select.

    A tied parameter is included, or excluded, if any of its names is.
    """
    check_model(model)
    sharded.refuse_if_sharded(model, "prune it first")
    if (live := next(live_masks(model), None)) is not None:
        raise ValueError(
            f"PyTorch's pruning is still masking {live.name!r}: call sparsetensor.sparsify(model) first"
        )
    included = set[int]().union(*_covered_ids(model, include, "include"))
    excluded = set[int]().union(*_covered_ids(model, exclude, "exclude"))
    selected: dict[str, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        if id(parameter) in excluded or (include is not None and id(parameter) not in included):
            continue
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"parameter {name!r} is lazy and has no values yet: run one forward pass first")
        if parameter.is_floating_point():
            selected[name] = parameter
    return selected


def reusable(selectors: Selectors) -> Selectors:
    """Turn an iterator of selectors into a list, so that the selectors can be read more than once."""
    return list(selectors) if isinstance(selectors, Iterator) else selectors


def _covered_ids(model: nn.Module, selectors: object, argument: str) -> Iterator[set[int]]:
    """Yield the ids of the parameters that each selector matches. `argument` names the option in errors."""
    if selectors is None:
        return
    if isinstance(selectors, str | type | nn.Module) or not isinstance(selectors, Iterable):
        selectors = [selectors]
    modules = dict(model.named_modules(remove_duplicate=False))
    named: dict[str, nn.Module | torch.Tensor] = dict(modules)
    named.update(model.named_parameters(remove_duplicate=False))
    for selector in selectors:
        if isinstance(selector, str):
            found = [one for name, one in named.items() if _matches(name, one, selector, argument)]
            if not _found_anywhere(model, bool(found)):
                advice = "" if selector.startswith("re:") else NameIndex(named).suggestion(selector)
                raise ValueError(f"{argument} names {selector!r}, which the model lacks{advice}")
        elif isinstance(selector, type) and issubclass(selector, nn.Module):
            found = [module for module in modules.values() if isinstance(module, selector)]
        elif isinstance(selector, nn.Module) and _found_anywhere(model, selector in modules.values()):
            found = [selector]
        else:
            raise TypeError(
                f"{argument} takes names, module types and modules of the model, not {selector!r}"
            )
        ids = {id(p) for one in found for p in (one.parameters() if isinstance(one, nn.Module) else [one])}
        yield model._with_tied_copies(ids) if isinstance(model, DistributedModule) else ids


def _found_anywhere(model: nn.Module, found_here: bool) -> bool:
    """Return whether any rank found a selector's match. A pipeline's rank sees only its own stage."""
    return model._on_any_rank(found_here) if isinstance(model, DistributedModule) else found_here


def _matches(name: str, named: nn.Module | torch.Tensor, selector: str, argument: str) -> bool:
    """Return whether a selector (shell pattern, class name, or "re:" and a regex) matches this name."""
    forms = name, without_wrappers(name)
    if selector.startswith("re:"):
        try:
            return any(re.match(selector.removeprefix("re:"), form) for form in forms)
        except re.error as error:
            raise ValueError(
                f"{argument} has {selector!r}, which is no regular expression: {error}"
            ) from None
    if isinstance(named, nn.Module) and any(base.__name__ == selector for base in type(named).__mro__):
        return True
    return any(fnmatchcase(form, selector) or fnmatchcase(form, f"*.{selector}") for form in forms)
