"""Telling why a packed parameter is given a part of a flat buffer as its `.data` or `.grad`.

A packed parameter can only copy the part. That serves a caller who is loading values, as model averaging
does. It fails one who wants the parameter to live in the buffer, and will train the buffer, as ZeRO does.
Such a caller hands back the very values that it took, so that is refused.
"""

import torch

from ...compat import torch_private
from ..packing import is_packed_as
from ..view import PackedView
from . import lossy_writes
from .origins import Origin, origin_of

_NO_ALIAS = (
    "a packed parameter was given a part of a larger tensor as its .data (first {0}). It took a copy, so "
    "later writes to either do not reach the other. Use parameter.data.copy_(part) if a copy is all that "
    "you need, and otherwise call sparsetensor.densify(model) first"
)
_NO_MOVE = (
    "{0} is packed, so it cannot live in a flat dense buffer, and would miss every write to that. Turn off "
    "the option that asks for this, such as parameters_as_bucket_view or a ZeRO stage, and shard with "
    "sparsetensor.distributed.fully_shard. Or call sparsetensor.densify(model) first. To load values from a "
    "buffer, use parameter.data.copy_(view)"
)
_NO_GRADIENT_BUFFER = (
    "{0} is packed, so its gradient cannot live in a flat dense buffer, and would never reach that. Turn off "
    "the option that asks for this, such as delay_all_reduce_named_params, or call "
    "sparsetensor.densify(model) first. For a gradient of zeros, assign torch.zeros_like(parameter)"
)


def refuse_move_into_buffer(parameter: PackedView, source: torch.Tensor, packed: PackedView) -> None:
    """Raise if `source`, which packs to `packed`, is assigned only so that the parameter aliases it."""
    if (
        type(source) is torch.Tensor
        and _may_be_a_new_home(source)
        and source.dtype == parameter.dtype
        and is_packed_as(parameter, packed._packed.pattern, packed.stride())
        and torch.equal(packed._packed.values, parameter._packed.values)
    ):
        raise RuntimeError(_NO_MOVE.format(parameter._packed.describe()))


def _may_be_a_new_home(part: torch.Tensor) -> bool:
    origin, base = origin_of(part), torch_private.base_of(part)
    if origin is Origin.FLATTEN_DENSE_TENSORS:
        return True
    if base is None or base.dim() != 1:  # `vector_to_parameters` hands over parts without a base.
        return False
    # A vector that was joined and then computed on holds a result, even if that equals the old values.
    return not (origin is Origin.CAT and torch_private.was_written_to(base))


def refuse_gradient_buffer(parameter: PackedView, grad: torch.Tensor) -> None:
    """Raise if a first gradient is a part of a new buffer of zeros, which backward is expected to fill."""
    base = torch_private.base_of(grad) if type(grad) is torch.Tensor else None
    if base is None or base.dim() != 1 or base.is_meta or parameter.grad is not None:
        return
    if not (torch_private.was_written_to(base) or origin_of(base) or base.any()):
        raise RuntimeError(_NO_GRADIENT_BUFFER.format(parameter._packed.describe()))


def warn_of_lost_alias(parameter: PackedView, source: torch.Tensor) -> None:
    """Warn if the parameter has copied a part of a larger tensor, where a dense one would alias it."""
    if type(source) is torch.Tensor and source.untyped_storage().nbytes() > source.nbytes:
        lossy_writes.warn(_NO_ALIAS, parameter._packed.describe())
