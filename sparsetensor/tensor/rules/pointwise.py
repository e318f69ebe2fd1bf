"""The rule for pointwise ops: run the op once over the kept values and the background.

The result is exact whether or not the op preserves zeros. All packed operands must have the same pattern and
memory order, and all other operands must be scalars. Otherwise the op falls back to dense copies.

A write to a parameter or a gradient must leave the background zero. Before the write, the op is tried on the
backgrounds alone, on the CPU, to find out whether it would drop nonzeros. After the write, the backgrounds
are reset to zero.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from ...compat.dispatcher_private import op_name
from ...compat.torch_private import OpOverload
from ..checks import DTYPES
from ..guards import lossy_writes
from ..storage import PackedStorage
from ..subclass import SparseTensor
from ..tables import Args, Kwargs, rule
from .arguments import map_tensors, written_tensors
from .fallback import fallback

aten = torch.ops.aten

# A function that maps each tensor argument of an op to the tensor that the op should run on instead.
Substitute = Callable[[torch.Tensor], torch.Tensor]

# PyTorch tags these ops as pointwise, but they are random or return no tensor.
_WRONGLY_TAGGED = {"aten::equal", "aten::rrelu", "aten::rrelu_with_noise", "aten::rrelu_with_noise_"}
_UNTAGGED = {
    "aten::zero_",
    "aten::zero",
    "aten::fill_",
    "aten::fill",
    "aten::abs_",
    "aten::rsub",
    "aten::masked_fill",
    "aten::masked_fill_",
}


def is_pointwise(op: OpOverload) -> bool:
    if op_name(op) in _WRONGLY_TAGGED or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    return torch.Tag.pointwise in op.tags or op_name(op) in _UNTAGGED


def shared_layout_of(operands: Iterable[object]) -> SparseTensor | None:
    """Return the first packed operand if all the others have its pattern and order, or are plain scalars."""
    first = None
    for operand in operands:
        if type(operand) is not SparseTensor:
            if isinstance(operand, torch.Tensor) and operand.dim() > 0:
                return None
        elif first is None:
            # A 0-dim tensor has different type promotion rules than the 1-D values that would replace it.
            if operand._order is None or not operand._order.size:
                return None
            first = operand
        elif operand._packed.pattern is not first._packed.pattern or operand._order != first._order:
            return None
    return first


def values_in(arguments: Iterable[Any]) -> list[Any]:
    """Return the arguments, with the packed values in place of each packed tensor."""
    return [arg._packed.values if type(arg) is SparseTensor else arg for arg in arguments]


def from_values(like: SparseTensor, values: torch.Tensor) -> torch.Tensor:
    """Wrap an op's result on the packed values as a tensor with the mask and geometry of `like`.

    Only floating-point results stay packed. For example, `w != 0` is a plain bool tensor.
    """
    pattern = like._packed.pattern
    if values.dtype in DTYPES:
        return like._over(PackedStorage(pattern, values), like.shape, like.stride(), like._order)
    return pattern.scatter(values).as_strided(like.shape, like.stride())


def locked_storages(targets: Iterable[torch.Tensor]) -> list[PackedStorage]:
    """Return the targets' storages whose background a write has to leave at zero."""
    return [
        storage
        for target in targets
        if type(target) is SparseTensor and (storage := target._packed).mask_locked
        if not storage.pattern.full
    ]


def storages_dropping_nonzeros(
    mask_locked: Sequence[PackedStorage], run: Callable[[Substitute], object]
) -> list[PackedStorage]:
    """Return the storages that a write would leave with a nonzero background, without making the write.

    `run(substitute)` must perform the write with `substitute(tensor)` in place of each tensor. Here each
    substitute is a single element on the CPU.

    The first trial assumes 1 for a scalar on another device, so that clipping or scaling gradients does not
    synchronize. It also assumes 1 for inf and NaN, because the NaN of `0 * inf` is not a value that anyone
    wants to keep. Only if that trial finds a nonzero does a second trial read the real scalars.
    """

    def trial(*, guess: bool) -> list[PackedStorage]:
        backgrounds: dict[PackedStorage, torch.Tensor] = {}

        def substitute(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, SparseTensor):
                if (guess and not tensor.is_cpu) or tensor.is_meta:
                    return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")
                return tensor.cpu().nan_to_num(1, 1, 1) if guess else tensor.cpu()
            storage = tensor._packed
            if storage not in backgrounds:
                if storage.mask_locked or storage.pattern.full or tensor.is_meta:
                    backgrounds[storage] = torch.zeros(1, dtype=tensor.dtype, device="cpu")
                else:
                    backgrounds[storage] = storage.background.to("cpu", copy=True)
            return backgrounds[storage]

        run(substitute)
        return [storage for storage in mask_locked if backgrounds[storage].item() != 0]

    return trial(guess=True) and trial(guess=False)


def pointwise(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run the op once on the packed values, or fall back if its operands do not share a layout."""
    first = shared_layout_of((*args, *kwargs.values()))
    if first is None:
        return fallback(op, args, kwargs)
    targets = written_tensors(op, args, kwargs)
    if not targets:
        return map_tensors(partial(from_values, first), _on_values(op, args, kwargs))
    # With only scalar inputs, the op would resize a packed `out=`.
    if set(map(type, targets)) != {SparseTensor} or SparseTensor not in map(type, args):
        return fallback(op, args, kwargs)
    mask_locked = locked_storages(targets)
    if mask_locked and not lossy_writes.dropping_is_expected():

        def trial(substitute: Substitute) -> None:
            op(*map_tensors(substitute, args), **map_tensors(substitute, kwargs))

        lossy_writes.report(storages_dropping_nonzeros(mask_locked, trial))
    _on_values(op, args, kwargs)
    for storage in mask_locked:
        storage.background.zero_()
    return targets[0] if len(targets) == 1 else tuple(targets)


def _on_values(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Call the op with the packed values in place of each packed tensor."""
    if SparseTensor in map(type, kwargs.values()):
        kwargs = dict(zip(kwargs, values_in(kwargs.values())))
    return op(*values_in(args), **kwargs)


@rule(aten.add_.Tensor)
def accumulate(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
    """Add a gradient on a fast path, because autograd does this for each parameter in each microbatch.

    The term is mask-locked, so its background is zero, and the target's background needs no trial or reset.
    """
    target, term = args
    if type(target) is type(term) is SparseTensor and not kwargs:
        storage, added, order = target._packed, term._packed, target._order
        if added.mask_locked and added.pattern is storage.pattern and order and order == term._order:
            storage.values.add_(added.values)
            return target
    return pointwise(op, args, kwargs)
