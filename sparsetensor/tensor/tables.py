"""The tables in which SparseTensor looks up the calls that PyTorch hands it, and how to fill them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..compat.torch_private import OpOverload

# An op's arguments can be anything that its schema allows.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Rule = Callable[[OpOverload, Args, Kwargs], Any]
TorchFunction = Callable[..., Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Rules(dict[OpOverload, Rule]):
    """An op without a rule of its own gets its family's, the first time that it is seen."""

    family_rule: Callable[[OpOverload], Rule]

    def __missing__(self, op: OpOverload) -> Rule:
        self[op] = self.family_rule(op)
        return self[op]


# For `__torch_dispatch__`, below autograd: what each ATen op does. These are complete and correct alone.
# They are in `rules/`, under `@rule`.
RULES = _Rules()
# For `__torch_function__`, above autograd: the functions and attributes that need more than their ATen ops.
# They are in `ops/`, under `@shortcut`, and in `interop/`, under `@override`.
OVERRIDES: dict[TorchFunction, TorchFunction] = {}
# The overrides that compute, which are the only ones that torch.compile is given.
SHORTCUTS: dict[TorchFunction, TorchFunction] = {}


def rule(*ops: OpOverload) -> Callable[[Rule], Rule]:
    """Make the decorated function `(op, args, kwargs)` the rule of these ATen ops."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def override(*functions: TorchFunction) -> Callable[[_Function], _Function]:
    """Run the decorated function in place of these torch functions. Inside it, they run as PyTorch's own."""

    def register(function: _Function) -> _Function:
        OVERRIDES.update(dict.fromkeys(functions, function))
        return function

    return register


def shortcut(*functions: TorchFunction) -> Callable[[_Function], _Function]:
    """Do as `override` does, and under torch.compile too."""

    def register(function: _Function) -> _Function:
        SHORTCUTS.update(dict.fromkeys(functions, function))
        return override(*functions)(function)

    return register


def getter(attribute: str) -> TorchFunction:
    """Return the function under which `__torch_function__` is told that a tensor's attribute is read."""
    return getattr(torch.Tensor, attribute).__get__


def setter(attribute: str) -> TorchFunction:
    """Return the function under which `__torch_function__` is told that a tensor's attribute is assigned."""
    return getattr(torch.Tensor, attribute).__set__
