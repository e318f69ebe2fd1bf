"""Finding the tensors among an op's arguments."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ...compat.dispatcher_private import op_name, written_arguments
from ...compat.torch_private import OpOverload
from ..tables import Args, Kwargs

# The schemas of these ops do not declare that the ops update the running statistics.
_BATCH_NORMS = {"aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm"}


@cache
def _written_arguments(op: OpOverload) -> dict[int, str]:
    undeclared = {3: "running_mean", 4: "running_var"} if op_name(op) in _BATCH_NORMS else {}
    return written_arguments(op) | undeclared


def map_tensors(function: Callable[[torch.Tensor], object], value: Any) -> Any:
    """Return `value` with the function applied to each tensor in it, inside any lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def written_tensors(op: OpOverload, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """Return the tensors that this call writes to."""
    found: list[torch.Tensor] = []
    for position, name in _written_arguments(op).items():
        value = args[position] if position < len(args) else kwargs.get(name)
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif value is not None:
            found.extend(value)
    return found
