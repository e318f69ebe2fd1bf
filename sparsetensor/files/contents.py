"""A description of a checkpoint's tensors that lets each tensor be read on demand."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import torch

from ..tensor import SparseTensor, raw
from .container import Spec


class Entry(NamedTuple):
    """One tensor of a checkpoint.

    Attributes:
        spec: its dtype and its dense shape.
        nnz: the number of kept values if it is packed, and otherwise None.
        read: returns the tensor, as a SparseTensor if it is packed.
    """

    spec: Spec
    nnz: int | None
    read: Callable[[], torch.Tensor]


class Contents(NamedTuple):
    """All the tensors of a checkpoint.

    Attributes:
        entries: each distinct tensor, under its first name.
        ties: maps each additional name of a tied tensor to its name in `entries`.
    """

    entries: dict[str, Entry]
    ties: dict[str, str]

    def by_every_name(self) -> dict[str, Entry]:
        """Return the entries, with each tied tensor repeated under all of its names."""
        return self.entries | {name: self.entries[first] for name, first in self.ties.items()}


def contents_of(tensors: Mapping[str, torch.Tensor]) -> Contents:
    """Describe tensors that are in memory. Identical views of the same memory are recorded as tied."""
    contents = Contents({}, {})
    first_names: dict[Hashable, str] = {}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise ValueError(f"{name!r} is not an ordinary dense tensor: convert it to one first")
        if tensor.is_meta:
            raise ValueError(
                f"{name!r} is on the meta device, so it has no values. Load the model without a device_map "
                "that offloads it, or undo accelerate's cpu_offload or disk_offload with "
                "accelerate.hooks.remove_hook_from_submodules(model)"
            )
        view = tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
        first = first_names.setdefault((view, tensor.is_conj(), tensor.is_neg()), name)
        if first != name and tensor.numel():
            contents.ties[name] = first
            continue
        spec = Spec(tensor.dtype, tuple(tensor.shape))
        if isinstance(tensor, SparseTensor) and raw.has_zero_background(tensor):
            contents.entries[name] = Entry(spec, tensor.nnz, tensor.detach)
        else:
            contents.entries[name] = Entry(spec, None, tensor.detach().to_dense)
    return contents
