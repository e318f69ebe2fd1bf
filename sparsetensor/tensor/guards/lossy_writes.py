"""Prevents a write to a packed parameter or gradient from silently losing values at pruned positions.

Such a write keeps the mask and drops the other nonzeros. It warns, or raises an error if the parameter is
frozen. An optimizer's update and a backward pass are expected to drop values, so they do neither.

This module also reports masks that differ between ranks, loaded weights that would regrow, and a mask that is
replaced after a CUDA graph has captured it.
"""

import warnings
from collections.abc import Iterable

import torch
import torch.distributed as dist

from ...compat import torch_private
from ...compat.callers import users_line
from ...errors import MaskError, SparsityWarning
from ..parameter_info import DenseLoad, ParameterInfo
from ..pattern import Pattern
from ..storage import PackedStorage
from .optimizer_steps import in_optimizer_update

# All warnings from one line of user code name the same parameter. Their text is then identical, so Python
# shows one warning for a loop over a whole model.
_first_subject_by_line: dict[tuple[str, str, int], str] = {}

_DROPPED = (
    "a write had nonzeros at pruned positions, and they were dropped (on this line, first for {0}). "
    "This is harmless if you are initialising or rewinding the weights. But a merged adapter, or an average "
    "(EMA) of a model whose masks change, is now wrong. To keep the dropped values, first call "
    "sparsetensor.densify on the model that is written to"
)
_FROZEN = (
    "this write puts nonzeros at pruned positions of {0}, which is frozen, so they would be dropped and "
    "training could not make up for the loss. Nothing was written. Call sparsetensor.densify(model) first, "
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
    """Return whether a flat dense buffer has a nonzero at a pruned position. This synchronizes the device."""
    if pattern.full or buffer.is_meta:
        return False
    return bool(buffer.count_nonzero() > pattern.gather(buffer).count_nonzero())


def report(storages_dropping_nonzeros: Iterable[PackedStorage], *, loads_checkpoint: bool = False) -> None:
    """Issue one warning, before a write, that these storages will lose nonzeros.

    Raises:
        RuntimeError: a storage belongs to a frozen parameter, and the write does not load a checkpoint.
    """
    storages = list(storages_dropping_nonzeros)
    if not storages:
        return
    frozen = next((storage for storage in storages if storage.frozen), None)
    if frozen is not None and not loads_checkpoint:
        raise RuntimeError(_FROZEN.format(frozen.describe()))
    warn(_DROPPED, storages[0].describe())


def refuse_mask_mismatch_between_ranks(storage: PackedStorage) -> None:
    """Raise MaskError if several ranks are running, because their masks for this storage differ.

    Call this when weights from a flat buffer do not fit the mask. DDP's constructor broadcasts rank 0's
    weights through such a buffer.
    """
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise MaskError(
            f"{storage.describe()} has a different mask on this rank than on rank 0, so the ranks would "
            "train different models: compute the mask from identical weights, or broadcast it, before "
            "sparsify"
        )


def report_regrowth(parameter: str, info: ParameterInfo) -> None:
    """At the first backward pass after a dense load, warn if the checkpoint was sparser than the mask."""
    dense_load, info.dense_load = info.dense_load, None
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
    """Issue a SparsityWarning that points at the user's line of code.

    `{0}` in the message is replaced with the first `subject` that this line triggered the warning for.
    """
    where = users_line()
    subject = _first_subject_by_line.setdefault((message, where.file, where.number), subject)
    warnings.warn(message.format(subject), SparsityWarning, where.stack_level)
