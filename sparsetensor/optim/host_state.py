"""A parameter's optimizer state in host memory, laid out like the parameter's values."""

from typing import Any

import torch

from ..tensor import SparseTensor
from ..tensor.geometry import compact_strides, flatten_in
from ..tensor.packing import is_packed_as, pack
from ..tensor.parameter import gradient_layout
from ..tensor.storage import PackedStorage
from ..tensor.subclass import wrap

_HOST = torch.device("cpu")


def stored_values(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """The entries that the parameter stores, of it, its gradient or its state. A flat view, if possible."""
    if isinstance(parameter, SparseTensor):
        assert isinstance(tensor, SparseTensor)
        return tensor._packed.kept
    return flatten_in(tensor.detach(), compact_strides(parameter))


def host_dtype(parameter: torch.Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def new_state(parameter: torch.Tensor) -> torch.Tensor:
    """Zeros. Packed, if the parameter is."""
    options: dict[str, Any] = {
        "dtype": host_dtype(parameter),
        "device": _HOST,
        "pin_memory": parameter.is_cuda,
    }
    if not isinstance(parameter, SparseTensor):
        return torch.empty_strided(parameter.shape, compact_strides(parameter), **options).zero_()
    pattern, stride = gradient_layout(parameter)
    return wrap(
        PackedStorage(pattern.to(_HOST), torch.zeros(pattern.slots, **options)), parameter.shape, stride
    )


def fits(state: torch.Tensor, parameter: torch.Tensor) -> bool:
    if (
        state.device != _HOST
        or state.dtype != host_dtype(parameter)
        or (parameter.is_cuda and not state.is_pinned())
    ):
        return False
    if not isinstance(parameter, SparseTensor):
        return not isinstance(state, SparseTensor) and state.stride() == compact_strides(parameter)
    pattern, stride = gradient_layout(parameter)
    return is_packed_as(state, pattern.to(_HOST), stride)


def converted(state: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """A copy that fits. Under a new mask, survivors keep their values and the others start at zero."""
    new, state = new_state(parameter), state.detach().to(_HOST)
    if isinstance(new, SparseTensor):
        new._packed.values.copy_(pack(state, new._packed.pattern, new.stride())._packed.values)
        return new
    return new.copy_(state)
