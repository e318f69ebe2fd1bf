"""Giving a live model's tensors new contents in place, and refusing beforehand where that would fail."""

from itertools import chain, pairwise

import torch
from torch import nn

from ..checkpoint.saving import storable_state
from ..files.contents import contents_of
from ..model import sharded
from ..model.swapping import can_change_mask_in_place, make_packed, make_plain
from ..tensor import SparseTensor, raw
from ..tensor.geometry import compact_strides
from ..tensor.guards.shared_memory import check_no_process_shares
from .states import Flat, Layout, check_no_merged_adapter, unwrapped


def writable_tensors(model: nn.Module) -> tuple[dict[str, torch.Tensor], Layout]:
    """Return the model's distinct tensors and their layout. Raise unless each can be changed by itself."""
    sharded.refuse_if_sharded(model, "give the Subscriber a model that this process holds whole")
    check_no_merged_adapter(model)
    state, own = unwrapped(storable_state(model)), set(map(id, chain(model.parameters(), model.buffers())))
    for name, tensor in state.items():
        if id(tensor) not in own:
            raise ValueError(f"{name!r} is neither a parameter nor a buffer, so it cannot change in place")
        if tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device: give the Subscriber a model on a real device")
        if (
            any(size > 1 and step == 0 for size, step in zip(tensor.shape, tensor.stride()))
            and tensor.numel()
        ):
            raise ValueError(
                f"{name!r} is expanded, so it cannot change in place: give it memory with clone()"
            )
    layout = Layout.of(contents_of(state))
    extents = sorted((*_extent(_memory(state[name])), name) for name in layout.specs if state[name].numel())
    for (device, _, end, name), (next_device, start, _, next_name) in pairwise(extents):
        if device == next_device and start < end:
            raise ValueError(f"{name!r} and {next_name!r} overlap in memory: give one its own with clone()")
    return {name: state[name] for name in layout.specs}, layout


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    return raw.values(tensor) if isinstance(tensor, SparseTensor) else tensor


def _extent(tensor: torch.Tensor) -> tuple[str, int, int]:
    """Return a plain tensor's device, and the addresses at which its entries start and end."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return str(tensor.device), tensor.data_ptr(), tensor.data_ptr() + span * tensor.itemsize


def needs_swap(name: str, target: torch.Tensor, new: Flat) -> bool:
    """Return whether `install` would turn a plain tensor into a packed one, or the reverse.

    Raise if `install` could not give the target its new mask.
    """
    if new.mask is None:
        return isinstance(target, SparseTensor) and not raw.pattern(target).full
    if not isinstance(target, nn.Parameter):
        raise ValueError(f"{name!r} is published as a packed parameter, but is a buffer of the model")
    if (mask := Flat.of(target, target.dtype).mask) is None or mask.digest != new.mask.digest:
        check_no_process_shares(target, f"parameter {name!r}")
    return not can_change_mask_in_place(target)


def install(name: str, target: torch.Tensor, new: Flat) -> None:
    """Make `target` equal `new`. Its memory stays the same unless its mask changes."""
    memory, stride = _memory(target), compact_strides(target)
    if new.values.numel() and (new.values.device, new.values.data_ptr()) == (
        memory.device,
        memory.data_ptr(),
    ):
        pass  # The patches were applied in place.
    elif isinstance(contents := new.tensor(), SparseTensor):
        packed = raw.in_order(contents, stride).to(target.device, target.dtype)
        assert isinstance(packed, SparseTensor)
        if isinstance(target, SparseTensor) and raw.pattern(target) is raw.pattern(packed):
            memory.copy_(raw.values(packed))
        else:
            make_packed(name, target, packed)
    elif needs_swap(name, target, new):
        make_plain(target, memory.new_empty_strided(target.shape, stride).copy_(contents))
    else:
        target.copy_(contents)
    torch.autograd.graph.increment_version(target)
