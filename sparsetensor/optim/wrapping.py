"""What the optimizers share that run another optimizer's class on the values."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

Loss = TypeVar("Loss")


def sample_of(optimizer: type[Optimizer], options: dict[str, Any], wrapper: str) -> Optimizer:
    """Return the optimizer over one number, which shows its defaults. Raise if it is no optimizer's class."""
    if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
        found = "an instance" if isinstance(optimizer, Optimizer) else f"{optimizer!r:.60}"
        raise TypeError(f"{wrapper} takes an optimizer's class, such as torch.optim.AdamW, not {found}")
    return optimizer([torch.nn.Parameter(torch.zeros(1, 1, device="cpu"))], **options)


def loss_from(closure: Callable[[], Loss] | None) -> Loss | None:
    """Call a step's closure, if it has one, with gradients on."""
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter group without its parameters."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def parameters_by_key(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[object, torch.Tensor]:
    """Return the optimizer's parameter for each key of a stored state."""
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    return dict(zip(keys, (parameter for group in optimizer.param_groups for parameter in group["params"])))
