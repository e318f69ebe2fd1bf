"""What the writes of an ordinary training step do to a zero background.

In general, a write to a parameter or a gradient is first tried on the background, and the background is reset
afterwards (see `pointwise.py`). That is always correct, so this module is only an optimization. Gradient
accumulation, zeroing and weight decay need neither the trial nor the reset, and clipping needs only the
reset.
"""

from collections.abc import Callable
from enum import Enum, auto

import torch

from ...compat.torch_private import OpOverload, is_fake
from ..subclass import SparseTensor
from ..tables import Args, Kwargs

aten = torch.ops.aten

# A number up to this size is finite in every supported dtype, so multiplying zero by it gives zero.
_MAX_SAFE_SCALAR = torch.finfo(torch.float16).max


class Zeros(Enum):
    """What a write does to the zeros at its target's pruned positions."""

    # The zeros keep their exact bits.
    STAY = auto()
    # The zeros may become -0 or NaN, so they need a reset. The reset loses no value, so it needs no warning.
    ARE_SCALED = auto()
    # The zeros may become nonzeros, so the write needs both the trial and the reset.
    MAY_CHANGE = auto()


def _after_scaling(target: object, factor: object) -> Zeros:
    if isinstance(factor, torch.Tensor):  # Clipping's factor, which is on the device.
        return Zeros.MAY_CHANGE if isinstance(factor, SparseTensor) else Zeros.ARE_SCALED
    return (
        Zeros.STAY
        if isinstance(factor, (int, float)) and 0 < factor <= _MAX_SAFE_SCALAR
        else Zeros.MAY_CHANGE
    )


def _after_adding(target: object, term: object, alpha: object = 1) -> Zeros:
    return _after_adding_lists([target], [term], alpha)


def _after_adding_lists(targets: list[object], terms: list[object], alpha: object = 1) -> Zeros:
    if not (isinstance(alpha, (int, float)) and abs(alpha) <= _MAX_SAFE_SCALAR):
        return Zeros.MAY_CHANGE
    for target, term in zip(targets, terms):
        if type(target) is SparseTensor and not (type(term) is SparseTensor and term._packed.mask_locked):
            return Zeros.MAY_CHANGE
    return Zeros.STAY


_KNOWN: dict[OpOverload, Callable[..., Zeros]] = {
    aten.zero_.default: lambda target: Zeros.STAY,
    aten._foreach_zero_.default: lambda targets: Zeros.STAY,
    aten.mul_.Tensor: _after_scaling,
    aten._foreach_mul_.Scalar: _after_scaling,
    aten._foreach_mul_.Tensor: _after_scaling,
    aten.add_.Tensor: _after_adding,
    aten._foreach_add_.List: _after_adding_lists,
}


def zeros_after(op: OpOverload, args: Args, kwargs: Kwargs) -> Zeros:
    """Return what a write does to its mask-locked targets' backgrounds. Its operands must share a layout."""
    known = _KNOWN.get(op)
    if known is None:
        return Zeros.MAY_CHANGE
    target = args[0][0] if isinstance(args[0], list) else args[0]
    if is_fake(target._packed.values if type(target) is SparseTensor else target):
        return Zeros.MAY_CHANGE  # The trial reads a value, which keeps the write out of a compiled graph.
    return known(*args, **kwargs)
