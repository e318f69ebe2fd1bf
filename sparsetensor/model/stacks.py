"""Finding a model's stacks of repeated blocks, which `prune` works through and a pipeline is split along."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.Sequential)
# A block is split further if an inner stack holds this fraction of its parameters, as in a Swin stage.
_SHARE_OF_AN_INNER_STACK = 2 / 3


class StopForward(BaseException):
    """Raised by a hook to end a model's `forward` early. The model's `except Exception` cannot catch it."""


def find_stacks(model: nn.Module, *, inner: bool) -> list[list[nn.Module]]:
    """Return the members of each outermost `ModuleList` or `Sequential` that has parameters.

    With `inner`, a member that consists mostly of a stack is replaced by that stack.
    """
    return [stack for stack in _stacks(model, inner) if parameter_count(*stack)]


def parameter_count(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _stacks(module: nn.Module, inner: bool) -> Iterator[list[nn.Module]]:
    if not isinstance(module, _CONTAINERS):
        for name, child in module.named_children():
            if name != "parametrizations":
                yield from _stacks(child, inner)
        return
    members: list[nn.Module] = []
    for member in _members(module):
        if inner and _is_mostly_a_stack(member):
            yield from (members, *_stacks(member, inner))
            members = []
        else:
            members.append(member)
    yield members


def _members(container: nn.Module) -> Iterator[nn.Module]:
    """Yield a container's modules. A nested list or dict cannot be called, so yield its modules instead."""
    for child in container.children():
        yield from _members(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def _is_mostly_a_stack(module: nn.Module) -> bool:
    """Return whether most parameters lie in one container, in which some composite module repeats."""
    least = _SHARE_OF_AN_INNER_STACK * parameter_count(module)
    for name, container in module.named_modules():
        if (
            isinstance(container, _CONTAINERS)
            and "expert" not in name
            and parameter_count(container) >= least
        ):
            composites = (child for child in container.children() if parameter_count(*child.children()))
            kinds = Counter((type(child), parameter_count(child)) for child in composites)
            if max(kinds.values(), default=0) > 1:
                return True
    return False
