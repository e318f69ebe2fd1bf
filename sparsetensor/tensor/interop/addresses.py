"""`data_ptr()` of a tensor that has no dense memory.

Libraries compare and hash addresses to find tied weights, and safetensors reads a tensor through one. A
`state_dict()` entry must alias its weight, so it cannot simply be a dense copy for their sake.
"""

import ctypes
from functools import cache, partial, total_ordering
from typing import Any

import torch

from ...compat import torch_private
from ...compat.callers import called_from
from ..pattern import Pattern
from ..storage import PackedStorage
from ..subclass import SparseTensor, dense_copy, wrap_view
from ..tables import override


@total_ordering
class Address(ctypes.py_object):
    """Compares, hashes and adds like an address, but is no integer, so that no kernel can be given it.

    It is a ctypes object because the pointer that `ctypes.cast` makes of one keeps its contents alive:
    here a list, which receives the dense image.
    """

    def __init__(self, storage: PackedStorage, offset: int, tensor: SparseTensor | None = None) -> None:
        self._image: list[torch.Tensor] = []
        super().__init__(ctypes.py_object(self._image))
        self._storage, self._offset, self._tensor = storage, offset, tensor

    def _key(self) -> tuple[int, int]:
        return id(self._storage), self._offset

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and self._key() == other._key()

    def __lt__(self, other: "Address") -> bool:
        return self._key() < other._key() if isinstance(other, Address) else NotImplemented

    def __add__(self, nbytes: int) -> "Address":
        return Address(self._storage, self._offset + nbytes)

    def __repr__(self) -> str:
        return f"<byte {self._offset} of a SparseTensor, which has no dense memory>"

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        # Others might write to the image, or keep only its address.
        allowed = called_from("safetensors.torch", within=2) and _casts_keep_contents()
        if self._tensor is None or not allowed:
            raise TypeError("a SparseTensor has no dense memory to point to: use tensor.to_dense()")
        with torch_private.no_torch_function():
            self._image[:] = [dense_copy(self._tensor)]
        return ctypes.c_void_p(self._image[0].data_ptr())


@cache
def _casts_keep_contents() -> bool:
    """It is not documented, and without it a file would be written from freed memory."""

    class Probe(ctypes.py_object):
        _as_parameter_ = ctypes.c_void_p(1)

    contents: list[None] = []
    return ctypes.cast(Probe(ctypes.py_object(contents)), ctypes.POINTER(ctypes.c_ubyte))._objects is contents


@override(torch.Tensor.data_ptr)
def _data_ptr(tensor: SparseTensor) -> Address | int:
    if torch_private.in_checkpoint_staging():
        return 0
    return Address(tensor._packed, int(tensor.storage_offset()) * tensor.element_size(), tensor)


@override(torch.Tensor.untyped_storage)
def _untyped_storage(tensor: SparseTensor) -> torch.UntypedStorage:
    """The wrapper's own storage, which has the dense size and no memory."""
    storage: Any = tensor.untyped_storage()
    storage.data_ptr = partial(Address, tensor._packed, 0)
    return storage


@override(torch.Tensor.storage)
def _typed_storage(tensor: SparseTensor) -> torch.TypedStorage:
    _untyped_storage(tensor)
    return tensor.storage()


@override(torch.Tensor.new_empty)
def _new_empty(tensor: SparseTensor, *args: Any, **options: Any) -> torch.Tensor:
    if not torch_private.in_checkpoint_staging():
        return tensor.new_empty(*args, **options)
    pattern = Pattern.fake(torch.empty(0, device="cpu"), tensor._packed.pattern.numel, 0)
    shell = PackedStorage(pattern, torch.empty(0, dtype=tensor._packed.values.dtype, device="cpu"))
    return wrap_view(shell, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)
