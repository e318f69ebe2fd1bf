"""Keeping an optimizer's state packed like its parameters, and getting a resumed run its own masks.

Trainer and accelerate store weights dense, so only the optimizer's file, which is packed, knows the masks.
A parameter therefore remembers how a dense checkpoint fitted it (`DenseLoad`) until that state arrives.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from ...compat import callers
from ...errors import MaskError
from ..checkpoint_loads import as_other_ranks_have_it, dense_load_of
from ..notes import DenseLoad
from ..packing import pattern_in
from ..parameter import change_mask, gradient_layout
from ..subclass import SparseTensor, pack
from ..tables import override

# The optimizers that have our hook. While one is loading, its entry holds the attributes that it had before.
_state_before_load: "WeakKeyDictionary[Optimizer, dict[str, object]]" = WeakKeyDictionary()
# The key under which a parameter's state names its mask, if that state has no entry for each weight.
FITS_ONE_MASK = "mask_digest"


def check_state_can_follow(
    optimizer: Optimizer | None, parameters: Iterable[tuple[str, torch.Tensor]]
) -> None:
    """Raise if the optimizer's state for one of these named parameters could not follow a new mask."""
    for name, parameter in parameters:
        if optimizer is not None and FITS_ONE_MASK in (optimizer.state.get(parameter) or {}):
            raise MaskError(
                f"the optimizer's state for {name!r} is quantized or paged, so it cannot follow a new mask. "
                "Nothing has changed. Change masks under an optimizer with ordinary state, or make a new one"
            )


def convert_state(
    optimizer: Optimizer | None, parameter: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Convert the optimizer's tensors that have one entry for each of the parameter's."""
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
    """`Optimizer.load_state_dict` asks this of each parameter."""
    _prepare_for_load(callers.optimizer_that_loads())
    return tensor.is_floating_point()


@override(torch.Tensor.to)
def _to(tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    """`Optimizer.load_state_dict` casts each piece of state with this."""
    _prepare_for_load(callers.optimizer_that_loads())
    return tensor.to(*args, **options)


def _prepare_for_load(optimizer: Optimizer | None) -> None:
    """Note what to put back if the load is refused, and have `_after_load` run ahead of the user's hooks."""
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
    """Give parameters the masks of their loaded state, and pack dense state as they are.

    If the state is refused, the optimizer gets back the attributes that it had `before`.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        if isinstance(parameter, SparseTensor):
            convert_state(optimizer, parameter, as_other_ranks_have_it)
    # A sharded optimizer has None for other ranks' state. Taking masks from it would make the ranks differ.
    is_sharded = any(state is None for state in optimizer.state.values())
    may_change = [p for p in parameters if not (is_sharded and isinstance(p, SparseTensor))]
    try:
        restored = [(p, weight) for p in may_change if (weight := _under_runs_mask(optimizer, p)) is not None]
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


def _under_runs_mask(optimizer: Optimizer, parameter: torch.Tensor) -> SparseTensor | None:
    """If the parameter has just loaded dense values, return them packed with its optimizer state's mask."""
    if (state := _masked_state(optimizer, parameter)) is None:
        return None
    if not isinstance(parameter, SparseTensor):
        raise MaskError(
            "this optimizer state comes from a run with packed weights, but the model is dense, so training "
            "would regrow the pruned weights. Call sparsetensor.sparsify(model) before loading it. To go on "
            "dense, call sparsetensor.densify(model, optimizer) after that"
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
    """Pack dense state. State that has a mask keeps it, since its weights may be loaded next.

    So does state whose mask keeps everything, unless the weights have come already, and without a mask.
    """
    if isinstance(state, SparseTensor) and not (state._packed.pattern.full and dense_load_of(parameter)):
        return state
    return pack(state, *gradient_layout(parameter))
