"""The `SparseTensor` class: its public methods, and the protocols through which PyTorch calls it.

Its base class, `PackedView`, holds the data. `__torch_function__` and `__torch_dispatch__` look each call up
in the tables of `tables.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compat import dispatcher_private, torch_private
from ..compat.torch_private import OpOverload, never_compiled, no_torch_function
from . import tracing
from .checks import DTYPES, as_mask, check_packable
from .geometry import compact_strides, flatten_in
from .guards import lossy_writes, offloaded_masks, swaps
from .guards.func_grad import mask_func_gradients
from .packing import Pack, Unpack, indices_of, mask_of, packed_storage, repacked_storage, values_of
from .parameter import become_parameter
from .pattern import Pattern
from .storage import PackedStorage
from .tables import OVERRIDES, RULES, SHORTCUTS, Args, Kwargs, getter, setter
from .view import PackedView

# PyTorch's own accessors of `.grad`. They go through `__torch_function__` unless it is disabled.
_read_grad, _write_grad = getter("grad"), setter("grad")
_NO_ZEROS = (
    "a packed parameter is being replaced by dense data that has no zeros (first {0}), so nothing in it is "
    "pruned any more. To prune it, call sparsetensor.sparsify(model, mask) again"
)


class SparseTensor(PackedView):
    """A tensor that stores only the entries that a mask keeps, and otherwise behaves like a dense tensor.

    Create one with `sparsify` or `from_dense`.

    A parameter or a parameter's gradient keeps its mask under every write, so its pruned entries stay zero.
    Loading a packed checkpoint is the exception: the parameter takes its mask. Any other SparseTensor gives
    exactly the results of a dense tensor. Its pruned positions share one value, `background()`. If a write
    gives them different values, the tensor stores every entry from then on.

    Example:
        >>> t = st.SparseTensor.from_dense(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), [[1, 0], [0, 1]])
        >>> t.values().tolist(), t.indices().tolist()
        ([1.0, 4.0], [0, 3])
        >>> (t + 1).tolist(), (t + 1).nnz
        ([[2.0, 1.0], [1.0, 5.0]], 2)
    """

    def __new__(  # type: ignore[misc]
        cls, data: object = None, *args: object, requires_grad: bool | None = None, **kwargs: object
    ) -> torch.Tensor:
        """Make a parameter, for libraries that rebuild one by `type(parameter)(data, requires_grad=...)`.

        Packed data keeps its mask. A weight that was offloaded to disk and comes back dense gets its old mask
        again. For other dense data the mask keeps the nonzeros, as in `sparsify` without a mask.
        """
        if not isinstance(data, torch.Tensor) or requires_grad is None or args or kwargs:
            raise TypeError("make a SparseTensor with SparseTensor.from_dense(dense, mask), or with sparsify")
        if not isinstance(data, SparseTensor) and data.dtype in DTYPES and not data.is_meta:
            data = SparseTensor.from_dense(data.detach(), offloaded_masks.mask_for(data))
            if data._packed.pattern.full:
                lossy_writes.warn(_NO_ZEROS, f"one of shape {tuple(data.shape)}")
        parameter = torch.nn.Parameter(data, requires_grad)
        if isinstance(parameter, SparseTensor):
            parameter._in_module = True
        return parameter

    __class__ = swaps.guarded_class
    __dict__ = swaps.guarded_dict

    @staticmethod
    @never_compiled
    def from_dense(dense: torch.Tensor, mask: torch.Tensor) -> "SparseTensor":
        """Pack the entries that a mask keeps. The others read as zero. The result is differentiable.

        Args:
            dense: a float64, float32, float16 or bfloat16 tensor.
            mask: a tensor, array or nested list of the same shape, with True or 1 where an entry is kept,
                and False or 0 elsewhere.

        Raises:
            MaskError: the mask does not fit, or the tensor cannot be packed.
        """
        if not isinstance(dense, torch.Tensor):
            raise TypeError(f"from_dense takes a tensor, not a {type(dense).__name__}")
        with no_torch_function():
            check_packable(dense, "the tensor")
            stride = compact_strides(dense)
            mask = as_mask(mask, dense.shape, "the tensor").to(dense.device)
            return Pack.apply(dense, Pattern.from_mask(flatten_in(mask, stride)), stride, SparseTensor)

    @never_compiled
    def to_dense(self, dtype: torch.dtype | None = None, *, masked_grad: bool | None = None) -> torch.Tensor:
        """Return a differentiable dense copy, as a plain tensor.

        Args:
            dtype: the result's dtype. By default it is this tensor's.
            masked_grad: has no effect. It is here because `torch.Tensor.to_dense` takes it.
        """
        with no_torch_function():
            dense = Unpack.apply(self)
        return dense if dtype is None else dense.to(dtype)

    @never_compiled
    def values(self) -> torch.Tensor:
        """Return the stored entries, in the order of `indices()`. The result is a differentiable copy."""
        with no_torch_function():
            return values_of(self)

    @never_compiled
    def indices(self) -> torch.Tensor:
        """Return the stored entries' positions in the flattened tensor, ascending, as a new tensor."""
        with no_torch_function():
            return indices_of(self)

    @never_compiled
    def mask(self) -> torch.Tensor:
        """Return a new bool tensor of this shape that is true at the stored entries."""
        with no_torch_function():
            return mask_of(self)

    def background(self) -> torch.Tensor:
        """Return the value of every entry that is not stored. It is zero for a parameter or a gradient."""
        return self._packed.background.sum()

    @property
    def nnz(self) -> int:
        """The number of stored entries. A stored entry may hold zero."""
        return self._packed.pattern.nnz if self._order is not None else int(self.mask().sum())

    # An optimizer reads the next two properties several times for each parameter. For speed, they handle the
    # usual cases without going through `__torch_function__`.
    @property
    @never_compiled
    def is_sparse(self) -> bool:  # type: ignore[override]
        """False, because the layout is `torch.strided` and not one of `torch.sparse`."""
        return False

    @property
    @never_compiled
    def grad(self) -> torch.Tensor | None:
        """The gradient. The gradient of a parameter is packed, with the parameter's mask."""
        with no_torch_function():
            grad = _read_grad(self)
        if grad is None or (type(grad) is SparseTensor and grad._packed.pattern is self._packed.pattern):
            return grad
        return _read_grad(self)  # `interop/attributes.py` packs it.

    @grad.setter
    @never_compiled
    def grad(self, grad: torch.Tensor | None) -> None:
        if grad is None:
            with no_torch_function():
                _write_grad(self, None)
        else:
            _write_grad(self, grad)  # `interop/attributes.py` packs it.

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def _is_param(self) -> bool:
        return self.__dict__.get("_is_param", False)

    @_is_param.setter
    @never_compiled
    def _is_param(self, value: bool) -> None:
        """`nn.Parameter(t)` sets this attribute, so this setter runs however a parameter is created."""
        if value:
            with no_torch_function():
                become_parameter(self)
        self.__dict__["_is_param"] = value

    def __get_tensor_shard__(self, index: object) -> torch.Tensor:
        """Return the shard that `torch.distributed.checkpoint` saves or loads into: the whole tensor."""
        alias = self.detach()
        alias._receives_checkpoint = True  # type: ignore[attr-defined]
        return alias

    # The protocol by which torch.compile traces a tensor subclass. It reads the two inner tensors by these
    # names. See `tracing.py`.
    @property
    def _packed_values(self) -> torch.Tensor:
        return self._packed.values

    @property
    def _packed_code(self) -> torch.Tensor:
        return self._packed.pattern.code

    @never_compiled
    def __tensor_flatten__(self) -> tuple[list[str], tracing.Description]:
        with no_torch_function():
            return tracing.flatten(self)

    @torch_private.hideable_static_method
    @never_compiled
    def __tensor_unflatten__(  # type: ignore[misc]
        inner: dict[str, torch.Tensor],
        description: tracing.Description,
        size: Sequence[int],
        stride: Sequence[int],
    ) -> "SparseTensor":
        with no_torch_function():
            return tracing.unflatten(SparseTensor, inner, description, size, stride)

    @never_compiled
    def _stable_hash_for_caching(self) -> str:
        with no_torch_function():
            return tracing.cache_key(self)

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Run a torch function, method or attribute access, using its override if it has one.

        `F.linear` and the other matrix products go to `ops/shortcuts.py`. Most other overrides are in
        `interop/`.
        """
        if torch.compiler.is_dynamo_compiling():  # Dynamo traces this method, so its branch is kept short.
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
        """Run an ATen op, below autograd, by its rule in `rules/`."""
        with no_torch_function():
            if not torch_private.outside_func_grad() or torch_private.in_forward_mode():
                mask_func_gradients(op, args)
            return RULES[op](op, args, kwargs or {})


def wrap(storage: PackedStorage, size: Sequence[int], stride: Sequence[int]) -> SparseTensor:
    """Make a tensor that views the whole of `storage`, with these compact strides."""
    return SparseTensor._over(storage, size, stride)


def pack(tensor: torch.Tensor, pattern: Pattern, stride: Sequence[int]) -> SparseTensor:
    """Make a tensor with `tensor`'s entries where the pattern keeps them, and zeros elsewhere.

    The pattern must be for the memory order of these compact strides. Autograd does not record this call.
    """
    return wrap(packed_storage(tensor, pattern, stride), tensor.shape, stride)


def repack(tensor: torch.Tensor, pattern: Pattern, stride: Sequence[int]) -> SparseTensor:
    """Like `pack`, but use less memory if the tensor is already packed. This may synchronize the GPU."""
    return wrap(repacked_storage(tensor, pattern, stride), tensor.shape, stride)


dispatcher_private.enable_foreach(SparseTensor)
