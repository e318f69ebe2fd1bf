"""Telling the user when a write to a parameter or its gradient does not fit the mask."""

import warnings
from collections.abc import Iterable

import torch

from ..compat import torch_private
from ..compat.callers import users_frame
from ..errors import MaskError, SparsityWarning
from .pattern import Pattern
from .storage import PackedStorage

# A line's warnings all name the same parameter, so that Python shows a loop over a whole model once.
_first_at: dict[tuple[str, str, int], str] = {}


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
    if not losers:
        return
    frozen = [storage for storage in losers if storage.frozen and not torch_private.in_load_state_dict()]
    which = (frozen or losers)[0].describe()
    if torch_private.in_ddp_broadcast():
        message = (
            f"{which} has a different mask on this rank than on rank 0, so the ranks would train different "
            "models: compute the mask from identical weights, or broadcast it, before sparsify"
        )
        if frozen:
            raise MaskError(message)
        warnings.warn(message, SparsityWarning, stacklevel=users_frame()[0])
    elif frozen:
        raise RuntimeError(
            f"this write puts nonzeros at pruned positions of {which}, which is frozen, so training would "
            "never make up for losing them. Nothing was written. Call sparsetensor.densify(model) first, "
            "or multiply the update by parameter.mask()"
        )
    else:
        warn(
            "a write had nonzeros at pruned positions, and they were dropped (on this line, first for {}). "
            "That is harmless when initialising or rewinding, but ruins an average (EMA) of a model whose "
            "masks change. To keep them, first call sparsetensor.densify on the model that is written to",
            which,
        )


def report_regrowth(storage: PackedStorage) -> None:
    """Call when training starts after a dense checkpoint was loaded."""
    hollow, storage.dense_load = storage.dense_load == "hollow", None
    if hollow:
        warn(
            "a loaded checkpoint is sparser than the model's mask (first for {}), so training will regrow "
            "weights that it had pruned. To keep its masks, call sparsetensor.sparsify(model) after loading",
            storage.describe(),
        )


def warn(message: str, which: str) -> None:
    """At the user's line. `{}` in the message stands for the first parameter that the line warned of."""
    level, line = users_frame()
    warnings.warn(message.format(_first_at.setdefault((message, *line), which)), SparsityWarning, level)
