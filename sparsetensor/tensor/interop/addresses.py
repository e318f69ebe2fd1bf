"""`data_ptr()` and `untyped_storage()` for a tensor that has no dense memory.

Libraries compare and hash addresses to find tied weights, so `data_ptr()` returns an `Address` object that
supports both. A `state_dict()` entry must alias its weight, so it cannot simply be a dense copy with a real
address. Two callers get special treatment, and are recognised on the call stack:

- safetensors reads a tensor through `ctypes.cast` of its address. For that call alone, the `Address` points
  to a dense copy, which lives as long as the resulting pointer.
- `torch.distributed.checkpoint.async_save` expects a wrapper subclass to behave like DTensor. It gets an
  address of 0, and an empty SparseTensor from `new_empty`.
"""

import ctypes
from functools import cache, partial, total_ordering
from typing import Any

import torch

from ...compat import callers, torch_private
from ..geometry import Geometry
from ..pattern import Pattern
from ..storage import PackedStorage
from ..subclass import SparseTensor
from ..tables import override
from ..view import dense_copy


@total_ordering
class Address(ctypes.py_object):
    """An object that compares, hashes and adds like an address. It is not an int, so no kernel accepts it.

    It subclasses `ctypes.py_object` because the pointer that `ctypes.cast` returns keeps the contents of such
    an object alive. The contents are a list, which receives the dense copy.
    """

    def __init__(self, storage: PackedStorage, offset: int, tensor: SparseTensor | None = None) -> None:
        self._dense_copy: list[torch.Tensor] = []
        super().__init__(ctypes.py_object(self._dense_copy))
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
        # Only safetensors gets a pointer. Other callers might write to the copy, or use it after it is freed.
        allowed = callers.is_safetensors_writer() and _casts_keep_contents()
        if self._tensor is None or not allowed:
            raise TypeError("a SparseTensor has no dense memory to point to: use tensor.to_dense()")
        with torch_private.no_torch_function():
            self._dense_copy[:] = [dense_copy(self._tensor)]
        return ctypes.c_void_p(self._dense_copy[0].data_ptr())


@cache
def _casts_keep_contents() -> bool:
    """Check that `ctypes.cast` keeps its argument's contents alive, which ctypes does not document.

    Otherwise safetensors would write a file from freed memory.
    """

    class Probe(ctypes.py_object):
        _as_parameter_ = ctypes.c_void_p(1)

    contents: list[None] = []
    return ctypes.cast(Probe(ctypes.py_object(contents)), ctypes.POINTER(ctypes.c_ubyte))._objects is contents


@override(torch.Tensor.data_ptr)
def _data_ptr(tensor: SparseTensor) -> Address | int:
    if callers.is_async_save():
        return 0
    return Address(tensor._packed, int(tensor.storage_offset()) * tensor.element_size(), tensor)


@override(torch.Tensor.untyped_storage)
def _untyped_storage(tensor: SparseTensor) -> torch.UntypedStorage:
    """Return the wrapper's own storage, which has the dense size and no memory."""
    storage: Any = tensor.untyped_storage()
    storage.data_ptr = partial(Address, tensor._packed, 0)
    return storage


@override(torch.Tensor.storage)
def _typed_storage(tensor: SparseTensor) -> torch.TypedStorage:
    _untyped_storage(tensor)
    return tensor.storage()


@override(torch.Tensor.new_empty)
def _new_empty(tensor: SparseTensor, *args: Any, **options: Any) -> torch.Tensor:
    """Give `async_save` the empty SparseTensor that it fills with copies of the attributes."""
    if not callers.is_async_save():
        return tensor.new_empty(*args, **options)
    pattern = Pattern.without_positions(torch.empty(0, device="cpu"), tensor._packed.pattern.numel, 0)
    shell = PackedStorage(pattern, torch.empty(0, dtype=tensor._packed.values.dtype, device="cpu"))
    return SparseTensor._over_part(shell, Geometry.of(tensor))
