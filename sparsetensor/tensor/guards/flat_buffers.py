"""Prevents a packed parameter from silently missing the updates to a flat buffer that it should alias.

ZeRO assigns a slice of a flat buffer to each parameter's `.data`, and then trains the buffer. DDP's delayed
all-reduce does the same with `.grad`. A packed parameter cannot alias dense memory, so it can only copy the
slice. A copy is enough for a caller that is just loading values, as in model averaging.

The two kinds of caller are told apart by the values. A caller that needs an alias assigns the values that the
parameter already has, or a slice of a new buffer of zeros as the gradient. Those assignments raise an error.
"""

import torch

from ...compat import torch_private
from ..packing import is_packed_as
from ..view import PackedView
from . import lossy_writes
from .origins import Origin, origin_of

_NO_ALIAS = (
    "a packed parameter was given a part of a larger tensor as its .data (first {0}). It took a copy, so "
    "later writes to the parameter or to the larger tensor do not reach the other. Use "
    "parameter.data.copy_(part) if you only need a copy, and otherwise call sparsetensor.densify(model) first"
)
_NO_MOVE = (
    "{0} is packed, so it cannot live in a flat dense buffer, and would miss every write to the buffer. Turn "
    "off the option that asks for this, such as parameters_as_bucket_view or a ZeRO stage, and shard with "
    "sparsetensor.distributed.fully_shard. Or call sparsetensor.densify(model) first. To load values from a "
    "buffer, use parameter.data.copy_(view)"
)
_NO_GRADIENT_BUFFER = (
    "{0} is packed, so its gradient cannot live in a flat dense buffer, and the buffer would stay zero. Turn "
    "off the option that asks for this, such as delay_all_reduce_named_params, or call "
    "sparsetensor.densify(model) first. For a gradient of zeros, assign torch.zeros_like(parameter)"
)


def refuse_move_into_buffer(parameter: PackedView, source: torch.Tensor, packed: PackedView) -> None:
    """Raise if `source` is assigned only to make the parameter alias it. `packed` is `source`, packed."""
    if (
        type(source) is torch.Tensor
        and _may_be_meant_as_storage(source)
        and source.dtype == parameter.dtype
        and is_packed_as(parameter, packed._packed.pattern, packed.stride())
        and torch.equal(packed._packed.values, parameter._packed.values)
    ):
        raise RuntimeError(_NO_MOVE.format(parameter._packed.describe()))


def _may_be_meant_as_storage(part: torch.Tensor) -> bool:
    origin, base = origin_of(part), torch_private.base_of(part)
    if origin is Origin.FLATTEN_DENSE_TENSORS:
        return True
    if base is None or base.dim() != 1:  # `vector_to_parameters` assigns slices that have no base.
        return False
    # A vector that was concatenated and then modified holds new values to load, even if they equal the old.
    return not (origin is Origin.CAT and torch_private.was_written_to(base))


def refuse_gradient_buffer(parameter: PackedView, grad: torch.Tensor) -> None:
    """Raise if `.grad` is None and is assigned a slice of a new zero buffer, which backward should fill."""
    base = torch_private.base_of(grad) if type(grad) is torch.Tensor else None
    if base is None or base.dim() != 1 or base.is_meta or parameter.grad is not None:
        return
    if not (torch_private.was_written_to(base) or origin_of(base) or base.any()):
        raise RuntimeError(_NO_GRADIENT_BUFFER.format(parameter._packed.describe()))


def warn_of_lost_alias(parameter: PackedView, source: torch.Tensor) -> None:
    """Warn if the parameter has copied a slice of a larger tensor, which a dense parameter would alias."""
    if type(source) is torch.Tensor and source.untyped_storage().nbytes() > source.nbytes:
        lossy_writes.warn(_NO_ALIAS, parameter._packed.describe())
