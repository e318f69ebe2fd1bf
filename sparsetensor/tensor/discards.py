"""Telling the user when a write to a parameter or its gradient loses values at pruned positions."""

import sys
import warnings
from collections.abc import Iterable

import torch

from .. import torch_private
from ..errors import SparsityWarning
from .pattern import Pattern
from .storage import PackedStorage


def are_expected() -> bool:
    """Dropping what lands on pruned positions is the very job of a mask in a step and in backward."""
    return torch_private.in_backward() or torch_private.in_optimizer_step()


def would_discard(pattern: Pattern, buffer: torch.Tensor) -> bool:
    """Whether a flat dense buffer has a nonzero at a pruned position. Waits for the device."""
    if pattern.full or buffer.is_meta:
        return False
    return bool(buffer.count_nonzero() > pattern.gather(buffer).count_nonzero())


def report(losers: Iterable[PackedStorage]) -> None:
    """Call before one write, with the storages that would lose nonzeros: raises, or warns once."""
    losers = list(losers)
    for storage in losers:
        if storage.frozen and not torch_private.in_load_state_dict():
            raise RuntimeError(
                f"this write puts nonzeros at pruned positions of {storage.describe()}, which is frozen, so "
                "training would never make up for losing them. Nothing was written. Call "
                "sparsetensor.densify(model) first, or multiply the update by parameter.mask()"
            )
    if losers:
        # No name in the text, so that Python shows a loop over all parameters once.
        warnings.warn(
            "a write to a sparse parameter or gradient had nonzeros at pruned positions; they were "
            "dropped. To keep them, call sparsetensor.densify(model) first",
            SparsityWarning,
            stacklevel=_users_stack_level(),
        )


def _users_stack_level() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("sparsetensor", "torch"):
        level, frame = level + 1, frame.f_back
    return level
