"""Placeholder modules, which let a model's `forward` run without most of its real modules."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from ...compat.torch_private import map_instances, with_children


class StandIn(nn.Module):
    """Replaces a module, and calls a function instead. Other attributes are read from the original.

    Args:
        original: the module, which need not hold its weights.
        call: the function that replaces `forward`.
        like: a tensor with the model's dtype and device. transformers reads both from the model's first
            parameter, so the stand-in holds an empty parameter like this tensor.
    """

    def __init__(self, original: nn.Module, call: Callable[..., Any], like: torch.Tensor) -> None:
        super().__init__()
        vars(self).update(original=original, forward=call)  # Avoid registering them as submodules.
        self.nothing = nn.Parameter(like.new_empty(0), requires_grad=False)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(vars(self)["original"], name)


def with_modules(model: nn.Module, modules: Mapping[str, nn.Module]) -> nn.Module:
    """Return a copy of the model with these modules replaced, by dotted name. All others are shared."""
    if "" in modules:
        return modules[""]
    below: dict[str, dict[str, nn.Module]] = {}
    for name, module in modules.items():
        child, _, rest = name.partition(".")
        below.setdefault(child, {})[rest] = module
    return with_children(
        model, {name: with_modules(model.get_submodule(name), own) for name, own in below.items()}
    )


def zeros_like_output(module: nn.Module, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    """Return zeros in the shape of the module's output for these arguments, without reading its weights."""

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    tensors = {
        name: to_meta(tensor) for name, tensor in chain(module.named_parameters(), module.named_buffers())
    }
    with torch.no_grad():
        output = torch.func.functional_call(
            module, tensors, *map_instances(torch.Tensor, to_meta, (args, kwargs))
        )
    return map_instances(torch.Tensor, lambda tensor: torch.zeros_like(tensor, device=device), output)


def hidden_states_in(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Return a block's first argument."""
    return args[0] if args else next(iter(kwargs.values()))
