"""SparseTensor: a strided view of packed storage."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compat import torch_private
from ..compat.torch_private import OpOverload, never_compiled, no_torch_function
from .geometry import Order, extent, order_of
from .storage import PackedStorage
from .tables import OVERRIDES, RULES, SHORTCUTS, Args, Kwargs

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class SparseTensor(torch.Tensor):
    """A tensor that stores only the entries that a mask keeps, and otherwise acts as the dense one.

    As a parameter or a parameter's gradient it keeps its mask under every write. Any other SparseTensor
    is exact under writes too: its pruned positions share one value, `background()`, and it stores every
    entry once they differ.
    """

    _packed: PackedStorage
    # Set if this tensor shows each entry of its storage exactly once. Two tensors with the same order and
    # pattern have their values in step.
    _order: Order | None

    def __new__(cls, *args: Any, **kwargs: Any) -> "SparseTensor":
        raise TypeError("make a SparseTensor with SparseTensor.from_dense(dense, mask), or with sparsify")

    @staticmethod
    def from_dense(dense: torch.Tensor, mask: torch.Tensor) -> "SparseTensor":
        """Pack the entries of `dense` where `mask` is true; the others read as zero. Differentiable."""
        return _call(SparseTensor.from_dense, dense, mask)

    def to_dense(self, dtype: torch.dtype | None = None, *, masked_grad: bool | None = None) -> torch.Tensor:
        """A plain tensor with the same contents. A differentiable copy."""
        dense = _call(SparseTensor.to_dense, self)
        return dense if dtype is None else dense.to(dtype)

    def values(self) -> torch.Tensor:
        """The stored entries, in the order of `indices()`. A differentiable copy."""
        return _call(SparseTensor.values, self)

    def indices(self) -> torch.Tensor:
        """The stored entries' positions in the flattened tensor, ascending. A copy."""
        return _call(SparseTensor.indices, self)

    def mask(self) -> torch.Tensor:
        """A bool tensor of this shape, true at the stored entries."""
        return _call(SparseTensor.mask, self)

    def background(self) -> torch.Tensor:
        """The value of every entry that is not stored. Zero for a parameter or a gradient."""
        return self._packed.background.sum()

    @property
    def nnz(self) -> int:
        """How many entries are stored. A stored entry may hold zero."""
        return self._packed.pattern.nnz if self._order is not None else int(self.mask().sum())

    # nn.Parameter(x) marks a tensor subclass by setting this attribute.
    @property
    def _is_param(self) -> bool:
        return self.__dict__.get("_is_param", False)

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        if value:
            _call(torch.nn.Parameter, self)
        self.__dict__["_is_param"] = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _call(SparseTensor.__reduce_ex__, self)

    # torch.compile's protocol. It reads the two inner tensors by these names.
    @property
    def _packed_values(self) -> torch.Tensor:
        return self._packed.values

    @property
    def _packed_code(self) -> torch.Tensor:
        return self._packed.pattern.code

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return _call(SparseTensor.__tensor_flatten__, self)

    @torch_private.hidden_from_module_conversion
    def __tensor_unflatten__(*description: Any) -> "SparseTensor":
        return _call(SparseTensor.__tensor_unflatten__, *description)

    def _stable_hash_for_caching(self) -> str:
        return _call(SparseTensor._stable_hash_for_caching, self)

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It reads this method, and should see little of it.
            with no_torch_function():
                return SHORTCUTS.get(func, func)(*args, **(kwargs or {}))
        for other in types:
            if other is not cls and other is not torch.Tensor:  # Another subclass goes first.
                return other.__torch_function__(func, (other,), args, kwargs or {})  # type: ignore[attr-defined]
        with no_torch_function():
            return OVERRIDES.get(func, func)(*args, **(kwargs or {}))

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with no_torch_function():
            if not torch_private.outside_func_grad():
                OVERRIDES[torch.func.grad]()
            return RULES[op](op, args, kwargs or {})


@never_compiled
def _call(name: Callable[..., Any], *args: Any) -> Any:
    """Methods are written in the modules that own their job, which register them under the method."""
    with no_torch_function():
        return OVERRIDES[name](*args)


def wrap(storage: PackedStorage, size: Sequence[int], stride: Sequence[int]) -> SparseTensor:
    """A new tensor over the whole of `storage`, in the memory order that these compact strides give."""
    return _make(storage, size, stride, order_of(size, stride, storage.pattern.numel))


def wrap_like(like: SparseTensor, storage: PackedStorage) -> SparseTensor:
    """`wrap`, in the order in which `like` shows the whole of its own storage."""
    return _make(storage, like.shape, like.stride(), like._order)


def _make(
    storage: PackedStorage, size: Sequence[int], stride: Sequence[int], order: Order | None
) -> SparseTensor:
    dtype, device = storage.values.dtype, storage.pattern.device
    tensor = torch_private.make_wrapper(SparseTensor, size, stride, dtype=dtype, device=device)
    tensor._packed, tensor._order = storage, order
    return tensor


def wrap_view(
    storage: PackedStorage, size: Sequence[int], stride: Sequence[int], offset: Any, dtype: torch.dtype
) -> SparseTensor:
    """A new tensor over any part of `storage`. A `dtype` other than the values' reinterprets their bits."""
    flat = wrap(storage, (storage.pattern.numel,), (1,))
    with no_torch_function(), torch_private.no_torch_dispatch():
        return adopt(_strided(flat, size, stride, offset, dtype), storage)


def adopt(geometry: torch.Tensor, storage: PackedStorage) -> SparseTensor:
    """The SparseTensor for a view taken of a bare wrapper. Call it with dispatch off."""
    tensor = torch_private.make_subclass(SparseTensor, geometry)
    tensor._packed = storage
    update_order(tensor)
    return tensor


def update_order(tensor: SparseTensor) -> None:
    storage = tensor._packed
    whole = tensor.dtype == storage.values.dtype and tensor.storage_offset() == 0
    tensor._order = order_of(tensor.shape, tensor.stride(), storage.pattern.numel) if whole else None


def view_in(buffer: torch.Tensor, tensor: SparseTensor) -> torch.Tensor:
    """The plain tensor that `tensor` stands for, as a view of its storage's dense buffer."""
    return _strided(buffer, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)


def _strided(
    flat: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: Any, dtype: torch.dtype
) -> torch.Tensor:
    if dtype != flat.dtype:
        whole_elements = flat.nbytes // dtype.itemsize * dtype.itemsize
        flat = flat[: whole_elements // flat.element_size()].view(dtype)
    return flat.as_strided(size, stride, offset)


def span(tensor: SparseTensor) -> tuple[Any, Any]:
    """The part of the dense buffer that the tensor can see."""
    length = extent(tensor.shape, tensor.stride())
    start = tensor.storage_offset() if length else 0
    return start, start + length


def dense_copy(tensor: SparseTensor) -> torch.Tensor:
    """A plain tensor with the same contents and strides, outside autograd. A slice scatters only itself."""
    pattern, values = tensor._packed.pattern, tensor._packed.values
    if tensor._order is not None:
        return pattern.scatter(values).as_strided(tensor.shape, tensor.stride())
    if tensor.dtype != values.dtype:
        return view_in(pattern.scatter(values), tensor)
    return pattern.scatter(values, *span(tensor)).as_strided(tensor.shape, tensor.stride())


torch_private.enable_foreach(SparseTensor)
