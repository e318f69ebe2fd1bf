"""Selecting the parameters to prune, from the `include` and `exclude` arguments of the pruning methods."""

import re
import warnings
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

import torch
from torch import nn

from ..base.names import NameIndex, without_wrappers
from ..compat.callers import users_line
from ..errors import SparsityWarning
from ..masks.live import live_masks
from ..model import sharded
from ..model.distributed_module import DistributedModule
from ..model.swapping import check_model
from ..tensor.checks import check_packable
from .layouts import Kind, layouts_of
from .model_weights import ModelWeights, whole_model_names

_Selector = str | type[nn.Module] | nn.Module
Selectors = _Selector | Iterable[_Selector] | None


def chosen_weights(model: nn.Module, include: Selectors, exclude: Selectors) -> ModelWeights:
    """Return the weights that `prunable_weights` selects, in a model that may be sharded or a pipeline."""
    return ModelWeights(model, whole_model_names(model, _prunable(model, include, exclude)))


def weights_for_training(model: nn.Module, include: Selectors, exclude: Selectors) -> ModelWeights:
    """Like `chosen_weights`, but without `include`, leave the embeddings and the head over them dense.

    Pruning those costs a language model far more loss than pruning as many weights in its blocks. They are
    still pruned if they are packed already, or if the model has nothing else.
    """
    chosen = chosen_weights(model, include, exclude)
    if include is not None:
        return chosen
    packed = whole_model_names(model, {w.name: w for w in chosen.own.values() if w.is_packed})
    spared = _embeddings_and_head(model).difference(packed)
    sizes = {name: shape.numel() for name, shape in chosen.shapes.items()}
    names = [name for name in sizes if name not in spared] or list(sizes)
    if (share := 1 - sum(sizes[name] for name in names) / max(1, sum(sizes.values()))) > 0.5:
        warnings.warn(
            f"the embeddings and the head hold {share:.0%} of the weights, and stay dense by default. Pass "
            "include='*' to prune them too, or name them in exclude",
            SparsityWarning,
            stacklevel=users_line().stack_level,
        )
    return ModelWeights(model, names)


def _embeddings_and_head(model: nn.Module) -> set[str]:
    """Return the names of the embeddings, and of any head: a linear layer with an output for each token.

    A layer counts as a head only if it is the model's last linear layer, or has "head" in its name.
    """

    def weights_of(*kinds: type[nn.Module]) -> ModelWeights:
        ids = {id(p) for m in model.modules() if isinstance(m, kinds) for p in m.parameters(recurse=False)}
        own = {name: p for name, p in model.named_parameters() if id(p) in ids and p.dim() == 2}
        return ModelWeights(model, whole_model_names(model, own))

    tables, linear = weights_of(nn.Embedding, nn.EmbeddingBag).shapes, weights_of(nn.Linear).shapes
    candidates = [name for name in linear if "head" in name] + list(linear)[-1:]
    return {*tables, *(name for name in candidates if linear[name] in tables.values())}


def prunable_weights(model: nn.Module, include: Selectors, exclude: Selectors) -> dict[str, torch.Tensor]:
    """Return, by name, the selected weight matrices and embeddings, and any selected packed parameter.

    If a selector in `include` matches no weight matrix or embedding, the other parameters that it matches are
    returned too, provided that they have two or more dimensions. So a gain or an adapter is pruned only on
    request.
    """
    check_model(model)
    sharded.refuse_if_sharded(model, "prune it first")
    return _prunable(model, include, exclude)


def _prunable(model: nn.Module, include: Selectors, exclude: Selectors) -> dict[str, torch.Tensor]:
    check_model(model)
    packed = {key for key, weight in sharded.weights_by_id(model).items() if weight.is_packed}
    include = reusable(include)
    selected = selected_parameters(model, include, exclude)
    layouts = layouts_of(model)
    matrices = {key for key, layout in layouts.items() if layout.kind is not Kind.NO_MATRIX}
    allowed = matrices | packed
    for covered in _covered_ids(model, include, "include"):
        if not covered & matrices:
            allowed |= covered
    weights = {
        name: parameter
        for name, parameter in selected.items()
        if parameter.dim() >= 2 and id(parameter) in allowed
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
        yield _with_tied_copies(model, ids) if isinstance(model, DistributedModule) else ids


def _with_tied_copies(model: DistributedModule, ids: set[int]) -> set[int]:
    """Return these parameter ids, plus those of this rank's parameters that are tied to another rank's."""
    names = whole_model_names(model, {name: p for name, p in model.named_parameters() if id(p) in ids})
    return {id(p) for name, p in model.named_parameters() if model._places[name].name in names}


def _found_anywhere(model: nn.Module, found_here: bool) -> bool:
    """Return whether any rank found a selector's match. A pipeline's rank sees only its own stage."""
    return model._reduce(found_here, max) if isinstance(model, DistributedModule) else found_here


def _matches(name: str, named: nn.Module | torch.Tensor, selector: str, argument: str) -> bool:
    """Return whether a selector (shell pattern, class name, or "re:" and a regex) matches this name."""
    forms = name, without_wrappers(name)
    if selector.startswith("re:"):
        try:
            return any(re.match(selector.removeprefix("re:"), form) for form in forms)
        except re.error as error:
            raise ValueError(
                f"{argument} has {selector!r}, which is not a regular expression: {error}"
            ) from None
    if isinstance(named, nn.Module) and any(base.__name__ == selector for base in type(named).__mro__):
        return True
    return any(fnmatchcase(form, selector) or fnmatchcase(form, f"*.{selector}") for form in forms)
