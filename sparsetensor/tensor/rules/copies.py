"""Clones, casts, device moves and `copy_`."""

from typing import Any

import torch

from ...compat import torch_private
from ...compat.torch_private import OpOverload
from .. import discards
from ..geometry import flatten_in
from ..interop.resuming import note_dense_load
from ..packing import plain, rearrange
from ..parameter import change_mask
from ..storage import PackedStorage
from ..subclass import SparseTensor, wrap, wrap_view
from ..tables import Args, Kwargs, rule
from .creation import packed_strides, without_format
from .fallback import fallback

aten = torch.ops.aten


@rule(aten.clone.default, aten._to_copy.default)
def convert(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    tensor = args[0]
    stride = packed_strides(tensor, kwargs)
    if stride is None:
        return fallback(op, args, kwargs)
    source = rearrange(tensor, stride)
    values = op(source.values, **without_format(kwargs))
    storage = PackedStorage(source.pattern.to(values.device), values, name=source.name)
    return wrap(storage, tensor.shape, stride)


@rule(aten.copy_.default)
def copy_(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    target, source, *options = args
    if not isinstance(target, SparseTensor) or target._order is None or source.shape != target.shape:
        return fallback(op, args, kwargs)
    storage = target._packed
    if isinstance(source, SparseTensor) and source._order is not None:
        packed = rearrange(source, target.stride())
        if packed.pattern.digest == storage.pattern.digest:
            _copy_values(storage, packed, options)
            if (
                storage.dense_load is not None
                and packed is not storage
                and torch_private.in_load_state_dict()
            ):
                storage.dense_load = None
            return target
        # A parameter takes the mask of a checkpoint, and any other tensor that of what it is given.
        adopts = not storage.mask_locked or (
            torch_private.in_load_state_dict() and packed.has_zero_background()
        )
        if adopts and not storage.traced_input:
            values = packed.values.to(storage.values, copy=True)
            change_mask(target, PackedStorage(packed.pattern.to(values.device), values))
            return target
    if not storage.mask_locked or source.layout != torch.strided:
        return fallback(op, args, kwargs)
    buffer = flatten_in(plain(source).to(target.device, target.dtype, *options), target.stride())
    lost = not discards.are_expected() and discards.would_discard(storage.pattern, buffer)
    if lost:
        discards.report([storage])
    storage.write(buffer)
    if torch_private.in_load_state_dict():
        note_dense_load(target, lost)
    return target


def _copy_values(target: PackedStorage, source: PackedStorage, options: list[Any]) -> None:
    if not target.mask_locked or source.mask_locked:
        target.values.copy_(source.values, *options)
        return
    if not discards.are_expected() and not source.has_zero_background():
        discards.report([target])
    target.kept.copy_(source.kept, *options)


@rule(aten._pin_memory.default)
def pin_memory(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    tensor, storage = args[0], args[0]._packed
    page_locked = PackedStorage(storage.pattern, op(storage.values, *args[1:], **kwargs), name=storage.name)
    return wrap_view(page_locked, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)


@rule(aten.is_pinned.default, aten.record_stream.default)
def about_memory(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    return op(args[0]._packed.values, *args[1:], **kwargs)


@rule(aten.is_same_size.default)
def is_same_size(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    return args[0].shape == args[1].shape
