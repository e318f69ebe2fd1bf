"""Pruning whole channels by their BatchNorm scales."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from .weights import Selectors, selected_parameters

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAYERS_WITH_FILTERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def selected_scales(model: nn.Module, include: Selectors, exclude: Selectors) -> list[str]:
    """Return the name of the scale of each BatchNorm layer that `include` and `exclude` select."""
    norms = {name: module for name, module in model.named_modules() if isinstance(module, _NORMS)}
    scales = {f"{name}.weight".lstrip("."): m.weight for name, m in norms.items() if m.weight is not None}
    if not scales:
        raise ValueError("score='batchnorm' needs BatchNorm layers with scales, and the model has none")
    selected_ids = set(map(id, selected_parameters(model, include, exclude).values()))
    selected = [name for name, scale in scales.items() if id(scale) in selected_ids]
    if not selected:
        raise ValueError("include and exclude leave no BatchNorm layer")
    return selected


def parameter_masks(model: nn.Module, channels: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Turn the masks of BatchNorm scales into masks for all parameters of their channels.

    A pruned channel loses its scale and its shift. It also loses the filter that computes it, unless that
    filter is tied or feeds something else too.
    """
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    preceding = dict(_preceding_layers(model, prefix=""))
    masks = {}
    for scale_name, keep in channels.items():
        norm_name = scale_name.rpartition(".")[0]
        parameters = list(model.get_submodule(norm_name).parameters())
        if norm_name in preceding:
            filters = model.get_submodule(preceding[norm_name]).get_parameter("weight")
            if uses[id(filters)] == 1 and len(filters) == len(keep):
                parameters.append(filters)
        for parameter in parameters:
            along_first_dim = keep.view(-1, *[1] * (parameter.dim() - 1))
            masks[names[id(parameter)]] = along_first_dim.expand(parameter.shape).clone()
    return masks


def _preceding_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, str]]:
    """Yield the names of each BatchNorm layer and of the layer whose output goes to it and nowhere else.

    If `torch.fx` cannot trace the module, its children are traced one by one.
    """
    if not any(isinstance(inner, _NORMS) for inner in module.modules()):
        return
    try:  # Tracing runs the user's code and adds attributes, so trace a copy that shares the weights.
        traced = copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})
        calls = [node for node in torch.fx.Tracer().trace(traced).nodes if node.op == "call_module"]
    except Exception:
        for name, child in module.named_children():
            yield from _preceding_layers(child, f"{prefix}{name}.")
        return
    call_counts = Counter(node.target for node in calls)
    for node in calls:
        if (
            isinstance(traced.get_submodule(str(node.target)), _LAYERS_WITH_FILTERS)
            and call_counts[node.target] == len(node.users) == 1
        ):
            (user,) = node.users
            if user.op == "call_module" and isinstance(traced.get_submodule(str(user.target)), _NORMS):
                yield f"{prefix}{user.target}", f"{prefix}{node.target}"
