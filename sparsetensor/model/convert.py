"""`sparsify` and `densify`: changing parameters between plain and packed, in place."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from .. import masks
from ..base import text
from ..base.interrupts import uninterrupted
from ..errors import MaskError, SparsityWarning
from ..masks.forms import Masks
from ..tensor import SparseTensor, raw
from ..tensor.geometry import compact_strides, flatten_in
from ..tensor.guards.resuming import convert_state
from ..tensor.guards.shared_memory import check_no_process_shares
from ..tensor.packing import is_packed_as
from ..tensor.pattern import Pattern
from ..tensor.subclass import pack, repack
from . import sharded
from .agreement import check_same_patterns
from .distributed_module import DistributedModule
from .swapping import can_change_mask_in_place, check_swappable, converting, make_packed, make_plain
from .weight import Weight, stand_in

Model = TypeVar("Model", bound=nn.Module)


def sparsify(
    model: Model, mask: Masks | None = None, *, optimizer: torch.optim.Optimizer | None = None
) -> Model:
    """Pack the masked parameters of `model`, in place, and return it.

    Parameters keep their identity, order, names, ties, hooks and attributes. Call it again to change
    masks; parameters that `mask` does not name stay as they are.

    Args:
        model: any module. Call this before wrapping it in DistributedDataParallel or torch.compile. For a
            sharded model or a pipeline, call it on every rank, with the masks of whole weights.
        mask: parameter or module name -> bool or 0/1 tensor or array of the parameter's shape, where True
            means keep; a state dict of `torch.nn.utils.prune`; or the path of a file with either. Without
            it, an already pruned model keeps its nonzeros, or the masks that PyTorch's pruning is applying.
        optimizer: an optimizer that has already stepped. Its state is packed too.

    Raises:
        MaskError: a name, shape or value in `mask` is wrong. Nothing has changed.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
        >>> model = st.sparsify(model, st.pruning.magnitude(model, 0.75, budget="uniform"))
        >>> model(torch.randn(8, 64)).sum().backward()
        >>> model[0].weight.nnz, model[0].weight.grad.nnz
        (1024, 1024)
    """
    check_optimizer(optimizer)
    with converting(model):
        targets, shards = _match(model, mask)
        optimizers = [] if optimizer is None else [optimizer]
        for weight, target in shards:
            weight.check_can_change(optimizers)
            _packed(target._replace(parameter=weight.gathered()))  # This refuses an inverted mask.
        check_swappable((t.name, t.parameter) for t in targets if not can_change_mask_in_place(t.parameter))
        changed = {
            t.name: Weight(t.name, t.parameter)
            for t in targets
            if not is_packed_as(t.parameter, t.pattern, t.stride)
        }
        for name, weight in changed.items():
            weight.check_can_change(optimizers)
            if weight.is_packed:
                check_no_process_shares(weight.parameter, f"parameter {name!r}")
        # All are packed before the first is replaced, so that running out of memory changes nothing.
        packed = [_packed(target) for target in targets]
        if not (shards or isinstance(model, DistributedModule)) and (
            problem := _why_nothing_is_saved(model, targets)
        ):
            warnings.warn(problem, SparsityWarning, stacklevel=2)
        for target, contents in zip(targets, packed):
            for live in target.live:
                live.remove()
            convert = partial(repack, pattern=target.pattern, stride=target.stride)
            with (
                changed[target.name].state_as_floats(optimizers) if target.name in changed else nullcontext()
            ):
                make_packed(target.name, target.parameter, contents)
                convert_state(optimizer, target.parameter, convert)
        for weight, target in shards:
            weight.change_mask(target.pattern, target.stride, optimizers)
    return model


def _match(
    model: nn.Module, mask: Masks | None
) -> tuple[list[masks.Target], list[tuple[Weight, masks.Target]]]:
    """Return the targets that this rank holds whole, and those that are sharded, each with its `Weight`.

    The masks of a pipeline's other stages are checked, and then left out. Ranks that share a sharded weight
    check that they have the same mask for it.
    """
    weights = sharded.weights_by_id(model)
    shards = {id(like): (w, like) for w in weights.values() if (like := w.stand_in()) is not w.parameter}
    if mask is None and shards:
        raise MaskError("a sharded model needs an explicit mask: pass one, or call sparsify before sharding")
    by_parameter = {id(weight.parameter): like for weight, like in shards.values()}
    stand_ins = {
        name: by_parameter.get(id(p), p) for name, p in model.named_parameters(remove_duplicate=False)
    }
    if isinstance(model, DistributedModule):
        by_first_name = {model._places[name].name: like for name, like in stand_ins.items()}
        for name, place in model._places.items():
            stand_ins[name] = by_first_name.setdefault(
                place.name, stand_in(place.like.shape, place.like.dtype, "cpu")
            )
    targets = masks.match(model, mask, stand_ins, sharded.whole_of)
    patterns = {id(target.parameter): target.pattern for target in targets}
    by_group = defaultdict(list)
    for weight, like in shards.values():
        for group in weight.parameter.device_mesh.get_all_groups():  # type: ignore[attr-defined]
            by_group[group].append((weight, patterns.get(id(like))))
    for group, members in by_group.items():
        check_same_patterns(
            [w.parameter for w, _ in members], [p for _, p in members], group, [w.name for w, _ in members]
        )
    of_id = {id(target.parameter): target for target in targets}
    return (
        [target for target in targets if id(target.parameter) in weights],
        [(weight, of_id[key]) for key, (weight, _) in shards.items() if key in of_id],
    )


def densify(model: Model, optimizer: torch.optim.Optimizer | None = None) -> Model:
    """Turn every packed parameter of `model` back into a plain one, in place, and return the model.

    Pruned entries become ordinary zeros, free to train.

    Args:
        model: a module with packed parameters. Delete any DistributedDataParallel wrapper first.
        optimizer: an optimizer whose state is to be unpacked too.

    Example:
        >>> layer = st.sparsify(nn.Linear(8, 8), {"weight": torch.eye(8)})
        >>> type(st.densify(layer).weight).__name__
        'Parameter'
    """
    check_optimizer(optimizer)
    with converting(model):
        sharded.refuse_if_sharded(
            model, "save it with sparsetensor.save, and load that into an unsharded model"
        )
        sparse = [(name, p) for name, p in model.named_parameters() if isinstance(p, SparseTensor)]
        check_swappable(sparse)
        weights, optimizers = [Weight(*named) for named in sparse], [] if optimizer is None else [optimizer]
        for weight in weights:
            weight.check_can_change(optimizers)
        for weight in weights:
            with weight.state_as_floats(optimizers):
                make_plain(weight.parameter, weight.parameter.to_dense())
                convert_state(optimizer, weight.parameter, lambda state: state.to_dense())
    return model


def replace_with_packed(
    module: nn.Module,
    parameters: Mapping[str, torch.Tensor],
    values: Mapping[str, torch.Tensor],
    keep: Mapping[str, torch.Tensor],
) -> None:
    """Give each of the module's parameters that `keep` names new values, packed under that mask.

    Either all parameters change or none does, even on Ctrl-C. The values and masks may be on any device.
    """
    with converting(module):
        check_swappable((n, parameters[n]) for n in keep if not can_change_mask_in_place(parameters[n]))
        packed = {}
        for name, mask in keep.items():
            parameter, stride = parameters[name], compact_strides(parameters[name])
            check_no_process_shares(parameter, f"parameter {name!r}")
            pattern = Pattern.from_mask(flatten_in(mask.to(parameter.device), stride))
            packed[name] = pack(values[name].to(parameter.device, parameter.dtype), pattern, stride)
        with uninterrupted():
            for name, contents in packed.items():
                make_packed(name, parameters[name], contents)


def check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not isinstance(getattr(optimizer, "state", None), Mapping):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")


def _packed(target: masks.Target) -> SparseTensor:
    """Return the target's weight packed under its pattern, or raise if the mask looks inverted."""
    weight = target.weight()
    packed = repack(weight, target.pattern, target.stride)
    if target.pattern.nnz and not raw.values(packed).any() and weight.any():
        raise MaskError(
            f"the mask for parameter {target.name!r} keeps only zeros and prunes every nonzero weight. True "
            "means keep: if True means pruned in your mask, pass ~mask, or 1 - mask"
        )
    return packed


def _why_nothing_is_saved(model: nn.Module, targets: Sequence[masks.Target]) -> str | None:
    """Return why the call will not save the memory that the user hopes for, or None if it will."""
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
