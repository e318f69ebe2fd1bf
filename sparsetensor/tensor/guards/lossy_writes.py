"""Telling the user when a write to a parameter or its gradient does not fit the mask."""

import warnings
from collections.abc import Iterable

import torch
import torch.distributed as dist

from ...compat import torch_private
from ...compat.callers import users_line
from ...errors import MaskError, SparsityWarning
from ..notes import DenseLoad, ParameterNotes
from ..pattern import Pattern
from ..storage import PackedStorage
from .optimizer_steps import in_optimizer_update

# A line's warnings all name the same parameter, so that Python shows a loop over a whole model once.
_first_warned_of: dict[tuple[str, str, int], str] = {}

_DROPPED = (
    "a write had nonzeros at pruned positions, and they were dropped (on this line, first for {0}). "
    "This is harmless if you are initialising or rewinding the weights. But a merged adapter, or an average "
    "(EMA) of a model whose masks change, is now wrong. To keep them, first call sparsetensor.densify on the "
    "model that is written to"
)
_FROZEN = (
    "this write puts nonzeros at pruned positions of {0}, which is frozen, so training would "
    "never make up for losing them. Nothing was written. Call sparsetensor.densify(model) first, "
    "or multiply the update by parameter.mask()"
)
_IN_A_GRAPH = (
    "a mask that a CUDA graph has captured is being replaced (first for {0}). A replay of that graph would "
    "read and write freed memory: capture it again"
)


def dropping_is_expected() -> bool:
    """Return whether dropping nonzeros needs no warning: in an optimizer's update, or in a backward pass."""
    return torch_private.in_backward() or in_optimizer_update()


def would_discard(pattern: Pattern, buffer: torch.Tensor) -> bool:
    """Return whether a flat dense buffer has a nonzero at a pruned position. This waits for the device."""
    if pattern.full or buffer.is_meta:
        return False
    return bool(buffer.count_nonzero() > pattern.gather(buffer).count_nonzero())


def report(storages_dropping_nonzeros: Iterable[PackedStorage], *, loads_checkpoint: bool = False) -> None:
    """Warn once, before one write, that these storages will lose nonzeros.

    Raises:
        RuntimeError: one of them is frozen, and the write does not load a checkpoint.
    """
    storages = list(storages_dropping_nonzeros)
    if not storages:
        return
    frozen = next((storage for storage in storages if storage.frozen), None)
    if frozen is not None and not loads_checkpoint:
        raise RuntimeError(_FROZEN.format(frozen.describe()))
    warn(_DROPPED, storages[0].describe())


def refuse_first_ranks_weights(storage: PackedStorage) -> None:
    """Raise, among several ranks, for weights that come out of a flat buffer and do not fit the mask.

    That is how DDP broadcasts rank 0's weights when it is made.
    """
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise MaskError(
            f"{storage.describe()} has a different mask on this rank than on rank 0, so the ranks would "
            "train different models: compute the mask from identical weights, or broadcast it, before "
            "sparsify"
        )


def report_regrowth(parameter: str, notes: ParameterNotes) -> None:
    """Warn, as training starts after a dense checkpoint was loaded, if that was sparser than the mask."""
    dense_load, notes.dense_load = notes.dense_load, None
    if dense_load is DenseLoad.WAS_SPARSER_THAN_THE_MASK:
        warn(
            "a loaded checkpoint is sparser than the model's mask (first for {0}), so training will regrow "
            "weights that it had pruned. To keep its masks, call sparsetensor.sparsify(model) after loading",
            parameter,
        )


def report_stale_graphs(storage: PackedStorage) -> None:
    """Warn, before the storage's mask and values are replaced, if a CUDA graph has captured that mask."""
    if storage.pattern.captured:
        warn(_IN_A_GRAPH, storage.describe())


def warn(message: str, subject: str) -> None:
    """Warn at the user's line. `{0}` in the message stands for the first subject that the line warned of."""
    where = users_line()
    subject = _first_warned_of.setdefault((message, where.file, where.number), subject)
    warnings.warn(message.format(subject), SparsityWarning, where.stack_level)
