"""The rules for `zeros_like` and similar ops. Optimizers create their state with them, so it is packed."""

import torch

from ...compat.torch_private import OpOverload, is_fake
from ..checks import DTYPES
from ..geometry import format_strides
from ..packing import is_packed_as, pattern_in
from ..storage import PackedStorage
from ..subclass import SparseTensor, wrap
from ..tables import Args, Kwargs, rule
from ..view import plain
from .arguments import map_tensors

aten = torch.ops.aten


def packed_strides(tensor: SparseTensor, options: Kwargs) -> tuple[int, ...] | None:
    """Return the strides of a `*_like` result with these options, or None if the result must be dense."""
    if (
        tensor._order is None
        or (options.get("dtype") or tensor.dtype) not in DTYPES
        or options.get("layout") not in (None, torch.strided)
    ):
        return None
    memory_format = options.get("memory_format")
    if memory_format in (None, torch.preserve_format):
        return tensor.stride()
    stride = format_strides(tensor.shape, memory_format)
    if is_fake(tensor._packed.values) and not is_packed_as(tensor, tensor._packed.pattern, stride):
        return None  # Another memory order needs another pattern, which cannot be computed while tracing.
    return stride


def without_format(options: Kwargs) -> Kwargs:
    """Return the options for the flat values, which have no memory format."""
    return {key: value for key, value in options.items() if key != "memory_format"}


@rule(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default, aten.empty_like.default)
def constant_like(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Make a tensor with the same mask, whose kept values and background all equal the constant."""
    tensor, *rest = args
    stride = packed_strides(tensor, kwargs)
    if stride is None:
        return dense_like(op, args, kwargs)
    if op is aten.empty_like.default:  # Zeroing is cheap, and a parameter needs a zero background.
        op = aten.zeros_like.default
    values = op(tensor._packed.values, *rest, **without_format(kwargs))
    storage = PackedStorage(pattern_in(tensor, stride).to(values.device), values, name=tensor._packed.name)
    return wrap(storage, tensor.shape, stride)


@rule(aten.rand_like.default, aten.randn_like.default, aten.randint_like.default)
def dense_like(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Make a plain tensor of the same shape. No value is read, so nothing is scattered."""
    tensor, *rest = args
    return op(
        tensor._packed.values.new_empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype),
        *rest,
        **kwargs,
    )


@rule(aten.new_empty.default, aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)
def new(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Make a plain tensor that takes only its dtype and device from the packed one."""
    tensor, *rest = args
    return op(tensor._packed.values.new_empty(0, dtype=tensor.dtype), *map_tensors(plain, rest), **kwargs)


@rule(aten.new_empty_strided.default)
def new_empty_strided(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Keep the mask if the shape and strides are unchanged, and otherwise make a plain tensor.

    Autograd calls this op to allocate `.grad` when it has to copy an incoming gradient.
    """
    tensor, size, stride = args
    if tensor.shape == tuple(size) and tensor.stride() == tuple(stride) and tensor._order is not None:
        return constant_like(aten.zeros_like.default, (tensor,), kwargs)
    return new(op, args, kwargs)
