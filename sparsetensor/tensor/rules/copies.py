"""The rules for clones, casts, device moves and `copy_`."""

from weakref import WeakKeyDictionary

import torch

from ...compat.torch_private import OpOverload, is_fake
from ..checkpoint_loads import (
    claim_load,
    dense_if_broadcast,
    forget_dense_load,
    record_copy_outside_load,
    record_dense_load,
)
from ..geometry import flatten_in
from ..guards import lossy_writes, offloaded_masks
from ..guards.low_rank_writes import refuse_low_rank_change
from ..guards.origins import Origin, origin_of, record_origin
from ..packing import rearrange
from ..parameter import change_mask
from ..pattern import Pattern
from ..storage import PackedStorage
from ..subclass import SparseTensor, wrap
from ..tables import Args, Kwargs, rule
from ..view import plain, view_in, wrap_like
from .creation import packed_strides, without_format
from .fallback import fallback

aten = torch.ops.aten

# The CPU copy of each GPU pattern that has been moved to the CPU. Keeping it alive means that offloading
# copies a mask, and waits for that copy, only once.
_on_host: WeakKeyDictionary[Pattern, Pattern] = WeakKeyDictionary()


@rule(aten.clone.default, aten._to_copy.default)
def convert(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Clone, cast or move the values, under the same mask."""
    (tensor,) = args
    stride = packed_strides(tensor, kwargs)
    if stride is None:
        return fallback(op, args, kwargs)
    source = rearrange(tensor, stride)
    values = op(source.values, **without_format(kwargs))
    pattern = source.pattern.to(values.device)
    if values.is_cpu and pattern is not source.pattern:
        _on_host[source.pattern] = pattern
    elif values.is_meta and tensor._packed.info and not (tensor.is_meta or is_fake(source.values)):
        offloaded_masks.remember(tensor, pattern)
    return wrap(PackedStorage(pattern, values, name=source.name), tensor.shape, stride)


@rule(aten.copy_.default)
def copy_(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Copy to or from a packed tensor. A parameter keeps its mask, unless it loads a packed checkpoint."""
    target, source, *options = args
    if not isinstance(target, SparseTensor):
        return fallback(op, args, kwargs)
    loads_checkpoint = claim_load(target, source)
    if loads_checkpoint:
        source = dense_if_broadcast(source)
    if target._order is not None and source.shape == target.shape:
        is_packed = isinstance(source, SparseTensor) and source._order is not None
        if is_packed and _copy_packed(target, source, options, loads_checkpoint=loads_checkpoint):
            return target
        if target._packed.mask_locked and source.layout == torch.strided:
            _copy_kept_entries(target, source, options, loads_checkpoint=loads_checkpoint)
            return target
    return fallback(op, args, kwargs, loads_checkpoint=loads_checkpoint)


def _copy_packed(
    target: SparseTensor, source: SparseTensor, options: list[bool], *, loads_checkpoint: bool
) -> bool:
    """Copy the packed values directly, if the target has the source's mask or may adopt it.

    Return whether the copy was made.
    """
    storage, packed = target._packed, rearrange(source, target.stride())
    if packed.pattern.digest == storage.pattern.digest:
        _copy_values(storage, packed, options, loads_checkpoint=loads_checkpoint)
        if loads_checkpoint and packed is not storage:
            forget_dense_load(target)
        return True
    # A mask-locked tensor adopts a new mask only from a checkpoint. Any other adopts any source's mask.
    takes_mask = not storage.mask_locked or (loads_checkpoint and packed.has_zero_background())
    if takes_mask and not storage.is_compiler_input:
        values = packed.values.to(storage.values, copy=True)
        change_mask(target, wrap_like(target, PackedStorage(packed.pattern.to(values.device), values)))
        return True
    if not (loads_checkpoint or storage.is_compiler_input or lossy_writes.dropping_is_expected()):
        record_copy_outside_load(target, packed)
    return False


def _copy_values(
    target: PackedStorage, source: PackedStorage, options: list[bool], *, loads_checkpoint: bool
) -> None:
    if not target.mask_locked or source.mask_locked:
        target.values.copy_(source.values, *options)
        return
    if not lossy_writes.dropping_is_expected() and not source.has_zero_background():
        lossy_writes.report([target], loads_checkpoint=loads_checkpoint)
    target.kept.copy_(source.kept, *options)


def _copy_kept_entries(
    target: SparseTensor, source: torch.Tensor, options: list[bool], *, loads_checkpoint: bool
) -> None:
    """Copy the source's entries at the positions that a mask-locked target keeps."""
    storage = target._packed
    # The CPU reads the buffer immediately, so a copy to the CPU must be blocking.
    non_blocking = any(options) and not target.is_cpu
    buffer = flatten_in(plain(source).to(target.device, target.dtype, non_blocking), target.stride())
    lost_nonzeros = not lossy_writes.dropping_is_expected() and lossy_writes.would_discard(
        storage.pattern, buffer
    )
    if lost_nonzeros:
        if origin_of(source) is Origin.FLATTEN_DENSE_TENSORS:
            lossy_writes.refuse_mask_mismatch_between_ranks(storage)
        if not loads_checkpoint:
            refuse_low_rank_change(target, view_in(buffer, target))
        lossy_writes.report([storage], loads_checkpoint=loads_checkpoint)
    storage.write(buffer)
    if loads_checkpoint:
        record_dense_load(target, lost_nonzeros=lost_nonzeros)


@rule(aten.cat.default)
def cat(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Concatenate dense copies, and record that the result was made from packed tensors."""
    joined = fallback(op, args, kwargs)
    record_origin(joined, Origin.CAT)
    return joined


@rule(aten._pin_memory.default)
def pin_memory(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Copy the values into page-locked memory."""
    tensor, *options = args
    storage = tensor._packed
    values = op(storage.values, *options, **kwargs)
    return wrap_like(tensor, PackedStorage(storage.pattern, values, name=storage.name))


@rule(aten.is_pinned.default)
def is_pinned(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    """Return whether the values are pinned. The mask is copied to a GPU only once, so it does not count."""
    tensor, *options = args
    return op(tensor._packed.values, *options, **kwargs)


@rule(aten.is_same_size.default)
def is_same_size(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    one, other = args
    return one.shape == other.shape
