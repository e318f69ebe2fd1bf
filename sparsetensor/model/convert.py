"""`sparsify` and `densify`: changing parameters between plain and packed, in place."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from .. import masks
from ..base import text
from ..errors import MaskError, SparsityWarning
from ..masks.forms import Masks
from ..tensor import SparseTensor
from ..tensor.interop.resuming import convert_state
from ..tensor.packing import pack
from . import sharded
from .swapping import changes_in_place, check_swappable, converting, make_packed, make_plain

Model = TypeVar("Model", bound=nn.Module)


def sparsify(
    model: Model, mask: Masks | None = None, *, optimizer: torch.optim.Optimizer | None = None
) -> Model:
    """Pack the masked parameters of `model`, in place, and return it.

    Parameters keep their identity, order, names, ties, hooks and attributes. Call it again to change
    masks; parameters that `mask` does not name stay as they are.

    Args:
        mask: parameter or module name -> bool or 0/1 tensor or array of the parameter's shape, where True
            means keep; a state dict of `torch.nn.utils.prune`; or the path of a file with either. Without
            it, an already pruned model keeps its nonzeros, or the masks that PyTorch's pruning is applying.
        optimizer: one that has already stepped. Its state is packed too.

    Raises:
        MaskError: a name, shape or value in `mask` is wrong. Nothing has changed.
    """
    check_optimizer(optimizer)
    with converting(model):
        targets = masks.match(model, mask)
        check_swappable((t.name, t.parameter) for t in targets if not changes_in_place(t.parameter))
        # All are packed before the first is replaced, so that running out of memory changes nothing.
        packed = [_packed(target) for target in targets]
        if problem := _pointless(model, targets):
            warnings.warn(problem, SparsityWarning, stacklevel=2)
        for (name, parameter, pattern, stride, live_masks), contents in zip(targets, packed):
            for live in live_masks:
                live.remove()
            make_packed(name, parameter, contents)
            convert_state(optimizer, parameter, partial(pack, pattern=pattern, stride=stride))
    return model


def densify(model: Model, optimizer: torch.optim.Optimizer | None = None) -> Model:
    """Turn every packed parameter of `model` back into a plain one, in place, and return the model.

    Pruned entries become ordinary zeros, free to train. Pass `optimizer` to unpack its state too.
    """
    check_optimizer(optimizer)
    with converting(model):
        sharded.refuse(model, "save it with sparsetensor.save, and load that into an unsharded model")
        sparse = [(name, p) for name, p in model.named_parameters() if isinstance(p, SparseTensor)]
        check_swappable(sparse)
        for _, parameter in sparse:
            make_plain(parameter, parameter.to_dense())
            convert_state(optimizer, parameter, lambda state: state.to_dense())
    return model


def check_optimizer(optimizer: Any) -> None:
    if optimizer is not None and not isinstance(getattr(optimizer, "state", None), Mapping):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")


def _packed(target: masks.Target) -> SparseTensor:
    weight = target.weight()
    packed = pack(weight, target.pattern, target.stride)
    if target.pattern.nnz and not packed._packed.values.any() and weight.any():
        raise MaskError(
            f"the mask for parameter {target.name!r} keeps only zeros and prunes every nonzero weight. True "
            "means keep: if it means pruned in yours, pass ~mask, or 1 - mask"
        )
    return packed


def _pointless(model: nn.Module, targets: Sequence[masks.Target]) -> str | None:
    """Why the call will not save what the user hopes for, if it will not."""
    if not targets and not any(isinstance(p, SparseTensor) for p in model.parameters()):
        return (
            "nothing was packed, since there is no mask for any parameter: pass one, such as "
            "sparsetensor.pruning.magnitude(model, 0.8)"
        )
    # A trainable weight also saves on its gradient and optimizer state, which share its mask.
    frozen = [target for target in targets if not target.parameter.requires_grad]
    dense = sum(t.pattern.numel * t.parameter.itemsize for t in frozen)
    packed = sum(t.pattern.nnz * t.parameter.itemsize + t.pattern.code.nbytes for t in frozen)
    if packed > dense:
        return (
            f"packing the frozen weights costs more than it saves: {text.size(packed)} with their masks, "
            f"against {text.size(dense)} dense. Frozen 16-bit weights gain from 7% sparsity, and float32 "
            "ones from 4%: leave them out of the mask, or prune further"
        )
    return None
