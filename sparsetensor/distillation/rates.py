"""Choosing the learning rates of a distillation from its first steps.

Adam moves every weight by about its learning rate in each step. So a parameter's rate is proportional to the
size of its values, and the common factor is the one at which a step's first-order effect on the loss is about
as large as the loss. That factor grows with the batch size and with the damage that pruning has done, as the
best rate does.
"""

import math
import statistics

import torch
from torch.optim import Optimizer

from ..model.weight import kept_values

MEASURED_STEPS = 4
_EFFECT_OVER_LOSS = 1.3
# A step moves a weight by at least and at most these fractions of its parameter's root mean square.
_LEAST, _MOST = 1e-5, 0.03


def measure(optimizer: Optimizer, loss: float, *, is_first: bool) -> None:
    """Set each group's "peak_lr" from the gradients of this step and of the measured steps before it."""
    groups = optimizer.param_groups
    parameters = [group["params"][0] for group in groups]
    if is_first:
        sizes = [kept_values(p).float().square().mean().sqrt().nan_to_num().item() for p in parameters]
        # A parameter that starts at zero, such as an adapter's second matrix, gets a typical size.
        typical = statistics.median([size for size in sizes if size] or [1.0])
        for group, size in zip(groups, sizes):
            group["size"] = size or typical
    effect = sum(
        group["size"] * kept_values(parameter.grad).abs().sum(dtype=torch.float32).item()
        for group, parameter in zip(groups, parameters)
        if parameter.grad is not None
    )
    # The sums live in a group, so that the optimizer's state dict stores them.
    sums = (0.0, 0.0) if is_first else groups[0]["measured"]
    losses, effects = groups[0]["measured"] = (
        sums[0] + (loss if math.isfinite(loss) else 0),
        sums[1] + effect,
    )
    factor = min(_MOST, max(_LEAST, _EFFECT_OVER_LOSS * losses / effects)) if effects > 0 else _LEAST
    for group in groups:
        group["peak_lr"] = factor * group["size"]
