"""Stepping a 16-bit tensor in float32, and rounding the result back stochastically.

Rounding to the nearest value loses any update below half of the gap between 16-bit numbers. Stochastic
rounding picks the farther neighbour just often enough to be right on average, and needs no memory.

The thresholds are not drawn from a generator. They depend only on an entry's position and on the step count,
so replicas round alike, a resumed run repeats exactly, and the user's random numbers are not disturbed. From
step to step a threshold advances by the golden ratio, which spreads the thresholds more evenly than random
ones, so that a steady update is followed to within a few gaps.
"""

from collections.abc import Callable, Collection
from functools import cache

import torch

from ..model.flat_state import InnerParameter, State
from ..model.local_parts import local_part

# The step count of an optimizer that counts no "step" of its own is stored under this key.
_STEPS = "rounding_steps"
# Thresholds are multiples of 2**-16. These are the fractions of the golden ratio and of the root of 2.
_PER_STEP, _PER_POSITION = 40503, 27145
# The thresholds repeat after this many entries. A prime keeps them from lining up with a matrix's columns.
_PERIOD = 4093
# How many bits of a float32 significand each dtype lacks.
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_SIGN_AND_EXPONENT = -(2**23)


def is_16_bit(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _DROPPED_BITS


def widened(inner: InnerParameter) -> InnerParameter:
    """Return a float32 copy of a 16-bit parameter that has a gradient. Return any other as it is."""
    tensor, state = inner
    if not is_16_bit(tensor) or tensor.grad is None:
        return InnerParameter(tensor, {key: value for key, value in state.items() if key != _STEPS})
    wide = tensor.detach().float().requires_grad_(tensor.requires_grad)
    wide.grad = tensor.grad.float()
    return InnerParameter(
        wide,
        {key: v.float() if _is_per_value(v, tensor) else v for key, v in state.items() if key != _STEPS},
    )


def round_back(
    inner: InnerParameter, wide: InnerParameter, float32_keys: Callable[[], Collection[str]]
) -> State:
    """Write the stepped copy `wide` into the parameter, and return the parameter's new state.

    State keeps the dtype that it had. New state that has one float per value becomes bfloat16, unless its key
    is in `float32_keys()`. That holds for a float16 parameter too, whose squared gradients would underflow.
    """
    state = wide.state | {key: value for key, value in inner.state.items() if key == _STEPS}
    if wide.tensor is inner.tensor:
        return state
    step = state.get("step", 0)
    if not isinstance(step, torch.Tensor) and step == inner.state.get("step", 0):
        step = state[_STEPS] = state.get(_STEPS, 0) + 1
    thresholds = _thresholds(step, local_part(inner.tensor).device)
    round_into(inner.tensor, wide.tensor, thresholds)
    for key, value in state.items():
        if _is_per_value(value, wide.tensor):
            if key not in inner.state and key not in float32_keys():
                state[key] = round_into(torch.empty_like(value, dtype=torch.bfloat16), value, thresholds)
            elif is_16_bit(old := inner.state.get(key)):
                state[key] = round_into(old, value, thresholds)  # type: ignore[arg-type]
    return state


def _is_per_value(value: object, tensor: torch.Tensor) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and type(local_part(value)) is torch.Tensor
        and value.is_floating_point()
        and value.dim() > 0
        and (value.shape, value.device) == (tensor.shape, tensor.device)
    )


@cache
def _first_thresholds(device: torch.device) -> torch.Tensor:
    return torch.arange(_PERIOD, device=device) * _PER_POSITION


def _thresholds(step: torch.Tensor | int, device: torch.device) -> torch.Tensor:
    """Return integers below 2**16. A step count on a GPU is not read, since that would synchronize."""
    count = local_part(step).long() if isinstance(step, torch.Tensor) else step
    return (_first_thresholds(device) + count * _PER_STEP) & 0xFFFF


def round_into(target: torch.Tensor, wide: torch.Tensor, thresholds: torch.Tensor) -> torch.Tensor:
    """Round a float32 tensor into a 16-bit one, and return that. The float32 tensor is overwritten.

    A fraction of the gap is added away from zero, and the extra bits are cut off. A value that the 16-bit
    dtype holds exactly therefore never changes. Subnormal float16 values are rounded to the nearest.
    """
    dropped, values = _DROPPED_BITS[target.dtype], local_part(wide).detach().contiguous()
    # The quarter keeps an infinite gap from being multiplied by zero, and is rounded away otherwise.
    fractions = ((thresholds >> 16 - dropped) + 0.25).float().mul_(2**-23)
    flat = values.view(-1)
    whole = len(flat) - len(flat) % _PERIOD
    for rows in (flat[:whole].view(-1, _PERIOD), flat[whole:][None]):
        powers_of_two = (rows.view(torch.int32) & _SIGN_AND_EXPONENT).view(torch.float32)
        rows.addcmul_(powers_of_two, fractions[: rows.shape[1]])
    flat.view(torch.int32).bitwise_and_(-(2**dropped))
    local_part(target).copy_(values)
    return target
