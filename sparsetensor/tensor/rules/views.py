"""View ops. A view shares its base's storage, so only a size, strides and an offset are computed."""

from typing import Any

import torch

from ...compat import torch_private
from ...compat.dispatcher_private import op_name
from ...compat.torch_private import OpOverload
from ..geometry import format_strides
from ..parameter import become_parameter
from ..subclass import SparseTensor
from ..tables import Args, Kwargs, rule
from ..view import plain, update_order, view_in
from .arguments import map_tensors
from .fallback import fallback

aten = torch.ops.aten


# These ops return views, although their schemas do not declare it.
@rule(aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
def view(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run the op with dispatch disabled, which computes only the view's geometry, and share the storage."""
    base, *_ = args
    if not isinstance(base, SparseTensor):
        return op(*map_tensors(plain, args), **kwargs)
    with torch_private.no_torch_dispatch():
        return map_tensors(base._adopt, op(*args, **kwargs))


@rule(aten.detach.default, aten.lift_fresh.default)
def detach(op: OpOverload, args: Args, kwargs: Kwargs) -> SparseTensor:
    """Make an alias without recomputing its order, for speed: autograd detaches every stored gradient."""
    (tensor,) = args
    with torch_private.no_torch_dispatch():
        alias = torch_private.make_subclass(SparseTensor, tensor)
    alias._packed, alias._order = tensor._packed, tensor._order
    if tensor._receives_checkpoint:
        alias._receives_checkpoint = True
    return alias


@rule(aten.as_strided_copy.default, aten.as_strided_scatter.default)
def reads_whole_storage(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Run the op on the whole dense buffer, because it may read outside the tensor's own entries."""
    base, *rest = args
    if isinstance(base, SparseTensor):
        base = view_in(base._packed.pattern.scatter(base._packed.values), base)
    return op(base, *map_tensors(plain, rest), **kwargs)


# Lazy conjugation and negation are flags that only a plain tensor can carry.
rule(aten._conj.default, aten._neg_view.default)(fallback)


def in_place_view(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Change the tensor's geometry in place. The tensor can neither grow nor switch to other memory."""
    tensor, *rest = args
    name = op_name(op)
    if name == "aten::set_" and isinstance(tensor, SparseTensor) and tensor._is_param:
        raise RuntimeError(
            f"{tensor._packed.describe()} is packed, so set_ cannot move it into dense memory, as ZeRO does. "
            "Shard with sparsetensor.distributed.fully_shard, or call sparsetensor.densify(model) first. To "
            "load values, use copy_"
        )
    if name == "aten::set_":
        raise RuntimeError(
            "set_ cannot share memory with a SparseTensor: use copy_, assign to .data, or use "
            "tensor.to_dense()"
        )
    if not isinstance(tensor, SparseTensor):
        return op(*map_tensors(plain, args), **kwargs)
    with torch_private.no_torch_dispatch():
        if name in ("aten::resize_", "aten::resize_as_"):
            (wanted,) = rest
            size = wanted.shape if name == "aten::resize_as_" else torch.Size(wanted)
            if size.numel() > tensor.numel():
                raise RuntimeError(f"{name} cannot grow a SparseTensor: use tensor.to_dense()")
            if size != tensor.shape or kwargs.get("memory_format") is not None:
                stride = format_strides(size, kwargs.get("memory_format") or torch.contiguous_format)
                tensor.as_strided_(size, stride)
        else:
            op(*args, **kwargs)
    update_order(tensor)
    if tensor._is_param:
        become_parameter(tensor)
    return tensor
