"""The tables that SparseTensor consults, and the decorators that fill them."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..compat.torch_private import OpOverload

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Rule = Callable[[OpOverload, Args, Kwargs], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Rules(dict[OpOverload, Rule]):
    """An op without a rule of its own gets its family's, the first time it is seen."""

    family_rule: Callable[[OpOverload], Rule]

    def __missing__(self, op: OpOverload) -> Rule:
        self[op] = self.family_rule(op)
        return self[op]


# Below autograd: what each ATen op does. Complete and correct alone.
RULES = _Rules()
# Above autograd: Python-level functions and attributes that need more than their ATen ops.
OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {}
# The overrides that compute, which are the ones that torch.compile is given.
SHORTCUTS: dict[Callable[..., Any], Callable[..., Any]] = {}


def rule(*ops: OpOverload) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def override(*functions: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OVERRIDES.update(dict.fromkeys(functions, function))
        return function

    return register


def shortcut(*functions: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        SHORTCUTS.update(dict.fromkeys(functions, function))
        return override(*functions)(function)

    return register
