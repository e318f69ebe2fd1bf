"""Prevents a resumed run from training with the wrong masks, which would regrow pruned weights.

Trainer and accelerate save weights dense, so the run's masks are only in the optimizer's state, which is
saved packed. A parameter therefore records how a dense checkpoint fitted its mask (`DenseLoad`). When the
optimizer's state is loaded, the parameter adopts the state's mask, and any dense state is packed.

Optimizers have no global load hook. So `Optimizer.load_state_dict` is recognised on the call stack when it
first casts a state tensor, and a post-load hook is registered on that optimizer.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from ...compat import callers
from ...errors import MaskError
from ..checkpoint_loads import dense_if_broadcast, dense_load_of
from ..packing import pattern_in
from ..parameter import change_mask, gradient_layout
from ..parameter_info import DenseLoad
from ..subclass import SparseTensor, pack
from ..tables import override

# The optimizers that have the post-load hook. During a load, the value holds the optimizer's old attributes.
_state_before_load: "WeakKeyDictionary[Optimizer, dict[str, object]]" = WeakKeyDictionary()


def convert_state(
    optimizer: Optimizer | None, parameter: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Apply `convert` to each of the parameter's state tensors that has the parameter's shape."""
    if optimizer is not None:
        for key, value in _per_entry_state(optimizer, parameter):
            optimizer.state[parameter][key] = convert(value)


def _per_entry_state(optimizer: Optimizer, parameter: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in (optimizer.state.get(parameter) or {}).items():
        per_entry = isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.dim() > 0
        if per_entry and value.is_floating_point() and value.device == parameter.device:
            yield key, value


@override(torch.Tensor.is_floating_point)
def _is_floating_point(tensor: torch.Tensor) -> bool:
    """Detect `Optimizer.load_state_dict`, which calls this method on each parameter."""
    _prepare_for_load(callers.optimizer_that_loads())
    return tensor.is_floating_point()


@override(torch.Tensor.to)
def _to(tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    """Detect `Optimizer.load_state_dict`, which casts each state tensor with this method."""
    _prepare_for_load(callers.optimizer_that_loads())
    return tensor.to(*args, **options)


def _prepare_for_load(optimizer: Optimizer | None) -> None:
    """Save the optimizer's attributes in case the load is refused, and make `_after_load` its first hook."""
    if optimizer is None:
        return
    if optimizer not in _state_before_load:
        optimizer.register_load_state_dict_post_hook(_after_load, prepend=True)
    _state_before_load[optimizer] = {"state": optimizer.state, "param_groups": optimizer.param_groups}


def _after_load(optimizer: Optimizer) -> None:
    before, _state_before_load[optimizer] = _state_before_load[optimizer], {}
    if before:
        adopt_loaded_state(optimizer, before)


@torch.no_grad()
def adopt_loaded_state(optimizer: Optimizer, before: Mapping[str, object]) -> None:
    """Give each parameter the mask of its loaded optimizer state, and pack dense state like its parameter.

    If the state is refused, the optimizer's attributes are restored from `before`.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        if isinstance(parameter, SparseTensor):
            convert_state(optimizer, parameter, dense_if_broadcast)
    # A sharded optimizer holds None for other ranks' state. If each rank adopted only the masks of its own
    # shard, the ranks would end up with different masks.
    is_sharded = any(state is None for state in optimizer.state.values())
    may_change = [p for p in parameters if not (is_sharded and isinstance(p, SparseTensor))]
    try:
        restored = [
            (p, weight) for p in may_change if (weight := _packed_with_state_mask(optimizer, p)) is not None
        ]
    except MaskError:
        vars(optimizer).update(before)
        raise
    for parameter, weight in restored:
        change_mask(parameter, weight)
    for parameter in parameters:
        if isinstance(parameter, SparseTensor):
            convert_state(optimizer, parameter, partial(_packed_like, parameter))


def _masked_state(optimizer: Optimizer, parameter: torch.Tensor) -> SparseTensor | None:
    states = (state for _, state in _per_entry_state(optimizer, parameter) if isinstance(state, SparseTensor))
    return next((state for state in states if not state._packed.pattern.full), None)


def _packed_with_state_mask(optimizer: Optimizer, parameter: torch.Tensor) -> SparseTensor | None:
    """If the parameter has just loaded dense values, return them packed with its optimizer state's mask."""
    if (state := _masked_state(optimizer, parameter)) is None:
        return None
    if not isinstance(parameter, SparseTensor):
        raise MaskError(
            "this optimizer state comes from a run with packed weights, but the model is dense, so training "
            "would regrow the pruned weights. Call sparsetensor.sparsify(model) before loading the state. To "
            "continue training dense, call sparsetensor.densify(model, optimizer) after loading it"
        )
    storage, dense_load = parameter._packed, dense_load_of(parameter)
    if dense_load is None or parameter._order is None:
        return None
    pattern = pattern_in(state, parameter.stride())
    weight = pack(parameter, pattern, parameter.stride())
    lost = (
        dense_load is DenseLoad.LOST_NONZEROS
        or weight._packed.values.count_nonzero() < storage.values.count_nonzero()
    )
    if lost and pattern is not storage.pattern:
        raise MaskError(
            f"the checkpoint was trained with another mask for {storage.describe()} than the model has, and "
            "its weights did not survive loading. Load them into a dense model (for Hugging Face, "
            "from_pretrained(checkpoint)), call sparsetensor.sparsify(model), and resume with that model"
        )
    return weight


def _packed_like(parameter: SparseTensor, state: torch.Tensor) -> torch.Tensor:
    """Pack dense state like the parameter.

    Packed state keeps its own mask, because the matching weights may be loaded next. The exception is state
    whose mask keeps every entry, if the parameter has already loaded dense weights: that state is packed
    again.
    """
    if isinstance(state, SparseTensor) and not (state._packed.pattern.full and dense_load_of(parameter)):
        return state
    return pack(state, *gradient_layout(parameter))
