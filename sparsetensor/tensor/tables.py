"""The tables in which SparseTensor looks up PyTorch's calls, and the decorators that fill them."""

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
    """The rule of each ATen op. An op without its own rule gets its family's rule on first use."""

    family_rule: Callable[[OpOverload], Rule]

    def __missing__(self, op: OpOverload) -> Rule:
        self[op] = self.family_rule(op)
        return self[op]


# For `__torch_dispatch__`, below autograd: what each ATen op does. The rules alone give correct results for
# every op. They are defined in `rules/`, with `@rule`.
RULES = _Rules()
# For `__torch_function__`, above autograd: the functions and attributes that need more than their ATen ops.
# They are defined in `ops/`, `interop/` and `guards/`, with `@shortcut` or `@override`.
OVERRIDES: dict[TorchFunction, TorchFunction] = {}
# The subset of `OVERRIDES` that is defined with `@shortcut`. torch.compile sees only these overrides.
SHORTCUTS: dict[TorchFunction, TorchFunction] = {}


def rule(*ops: OpOverload) -> Callable[[Rule], Rule]:
    """Make the decorated function `(op, args, kwargs)` the rule of these ATen ops."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def override(*functions: TorchFunction) -> Callable[[_Function], _Function]:
    """Run the decorated function in place of these torch functions.

    Inside the override `__torch_function__` is disabled, so calling the same function runs PyTorch's version.
    """

    def register(function: _Function) -> _Function:
        OVERRIDES.update(dict.fromkeys(functions, function))
        return function

    return register


def shortcut(*functions: TorchFunction) -> Callable[[_Function], _Function]:
    """Like `override`, but the decorated function also runs under torch.compile."""

    def register(function: _Function) -> _Function:
        SHORTCUTS.update(dict.fromkeys(functions, function))
        return override(*functions)(function)

    return register


def getter(attribute: str) -> TorchFunction:
    """Return the `func` that `__torch_function__` receives when this attribute of a tensor is read."""
    return getattr(torch.Tensor, attribute).__get__


def setter(attribute: str) -> TorchFunction:
    """Return the `func` that `__torch_function__` receives when this attribute of a tensor is assigned."""
    return getattr(torch.Tensor, attribute).__set__
