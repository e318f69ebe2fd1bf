"""Refusing, at its first step, an optimizer that would train a sharded model incorrectly.

There are two such cases. The optimizer was created before sharding, and holds parameters that have since been
replaced. Or it is not elementwise, and `fully_shard` shows it flat vectors in place of matrices.
"""

import inspect
from collections.abc import Iterable
from functools import cache, partial
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ..compat.torch_private import never_compiled
from ..model import bare_values, sharded
from ..optim import OnValues, trial

# A replaced parameter gets this attribute, which names the kind of sharding that replaced it.
_REPLACED_BY = "_replaced_by"
_ADVICE = (
    "give it only the dense parameters, or use DistributedDataParallel. If its class only needs further "
    "arguments, make it with sparsetensor.optim.OnValues"
)

# The optimizers that have passed the check, each with its number of parameter groups at that time, and the
# number of modules that held bare values. A new mask can give bare values to a module that had none.
_passed: WeakKeyDictionary[Optimizer, tuple[int, int]] = WeakKeyDictionary()


def note_sharding(cause: str, replaced: Iterable[torch.Tensor]) -> None:
    """Record that `cause` has replaced these parameters, and check every optimizer at its next step."""
    for parameter in replaced:
        setattr(parameter, _REPLACED_BY, cause)
    _passed.clear()
    _watch_steps()


@cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_check)


@never_compiled
def _check(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    counts = len(optimizer.param_groups), len(bare_values.modules)
    if _passed.get(optimizer) == counts:
        return
    bare_values.optimizers.add(optimizer)
    flattened_ids = {key for module in bare_values.modules for key in sharded.packing_infos_by_id(module)}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if cause := getattr(parameter, _REPLACED_BY, None):
                raise RuntimeError(
                    f"this optimizer holds parameters that {cause} has replaced, so it would not train them: "
                    "make it after sharding the model"
                )
        shard = next((parameter for parameter in group["params"] if id(parameter) in flattened_ids), None)
        if shard is not None and not (optimizer in trial.already_tried or _is_wrapper(optimizer)):
            kind = type(optimizer)
            accepted = inspect.signature(kind).parameters
            arguments = {key: value for key, value in optimizer.defaults.items() if key in accepted}
            mode = trial.Mode("fully_shard", partial(kind, **arguments), _as_bare_values, _ADVICE)
            trial.check_elementwise(kind, arguments, group, shard.device, mode)
    _passed[optimizer] = counts


def _is_wrapper(optimizer: Optimizer) -> bool:
    """Return whether the optimizer wraps other optimizers, which are checked at their own steps."""
    members = (value if isinstance(value, list | tuple) else [value] for value in vars(optimizer).values())
    return isinstance(optimizer, OnValues) or any(isinstance(m, Optimizer) for some in members for m in some)


def _as_bare_values(matrix: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return the kept values and the background in one column, as `model/bare_values.py` holds them."""
    return F.pad(matrix[mask], (0, 1))[:, None]
