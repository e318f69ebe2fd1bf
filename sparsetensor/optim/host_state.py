"""A parameter's optimizer state in host memory, laid out like the parameter's values."""

import torch

from ..tensor import SparseTensor, raw
from ..tensor.geometry import compact_strides, flatten_in
from ..tensor.packing import is_packed_as
from ..tensor.parameter import gradient_layout
from ..tensor.subclass import pack

_HOST = torch.device("cpu")


def stored_values(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Return `tensor`'s entries at the positions that the parameter stores.

    `tensor` is the parameter, its gradient or a tensor of its state. The result is flat, and is a view where
    possible.
    """
    if isinstance(parameter, SparseTensor):
        assert isinstance(tensor, SparseTensor)
        return raw.kept(tensor)
    return flatten_in(tensor.detach(), compact_strides(parameter))


def host_dtype(parameter: torch.Tensor) -> torch.dtype:
    """Return the dtype of the parameter's master values and state: float32, or its own if that is wider."""
    return torch.promote_types(parameter.dtype, torch.float32)


def zeros_for(parameter: torch.Tensor) -> torch.Tensor:
    """Return zeros on the host, packed if the parameter is. State stays there, so it is not pinned."""
    dtype = host_dtype(parameter)
    if not isinstance(parameter, SparseTensor):
        stride = compact_strides(parameter)
        return torch.empty_strided(parameter.shape, stride, dtype=dtype, device=_HOST).zero_()
    pattern, stride = gradient_layout(parameter)
    values = torch.zeros(pattern.slots, dtype=dtype, device=_HOST)
    return raw.assemble(pattern.to(_HOST), values, parameter.shape, stride)


def has_host_layout(state: torch.Tensor, parameter: torch.Tensor) -> bool:
    """Return whether the state has the device, dtype, strides and mask that `zeros_for` would give it."""
    if state.device != _HOST or state.dtype != host_dtype(parameter):
        return False
    if not isinstance(parameter, SparseTensor):
        return not isinstance(state, SparseTensor) and state.stride() == compact_strides(parameter)
    pattern, stride = gradient_layout(parameter)
    return is_packed_as(state, pattern.to(_HOST), stride)


def to_host_layout(state: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Return a copy of the state in the layout of `zeros_for`.

    Under a new mask, entries that are still kept retain their values, and newly kept entries start at zero.
    """
    new, state = zeros_for(parameter), state.detach().to(_HOST)
    if isinstance(new, SparseTensor):
        raw.values(new).copy_(raw.values(pack(state, raw.pattern(new), new.stride())))
        return new
    return new.copy_(state)
