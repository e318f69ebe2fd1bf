"""Keeping an optimizer's state packed like its parameters, and getting a resumed run its own masks.

Trainer and accelerate store weights dense, so only the optimizer's file, which is packed, knows the masks.
A parameter therefore remembers how a dense checkpoint fitted it, until the optimizer's state arrives:
"fitted"; "hollow", with many zeros at kept positions; or "cut", with nonzeros dropped.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from ...compat import torch_private
from ...errors import MaskError
from .. import discards
from ..packing import pack, pattern_in
from ..parameter import change_mask, gradient_layout
from ..subclass import SparseTensor
from ..tables import override

_before_load: "WeakKeyDictionary[Optimizer, dict[str, Any]]" = WeakKeyDictionary()


def convert_state(
    optimizer: Optimizer | None, parameter: torch.Tensor, convert: Callable[[Any], torch.Tensor]
) -> None:
    """Convert the optimizer's tensors that have one entry for each of the parameter's."""
    if optimizer is not None:
        for key, value in _per_entry_state(optimizer, parameter):
            optimizer.state[parameter][key] = convert(value)


def _per_entry_state(optimizer: Optimizer, parameter: torch.Tensor) -> Iterator[tuple[Any, torch.Tensor]]:
    for key, value in optimizer.state.get(parameter, {}).items():
        per_entry = isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.dim() > 0
        if per_entry and value.is_floating_point() and value.device == parameter.device:
            yield key, value


def note_dense_load(parameter: SparseTensor, lost: bool) -> None:
    storage = parameter._packed
    if storage.values.is_meta:
        return
    nonzeros = int(storage.values.count_nonzero())
    # An embedding's padding row is zero without being pruned, and so is a matrix that starts at zero.
    allowed = max(storage.pattern.nnz // 100, parameter.shape[-1] if parameter.dim() else 1)
    hollow = nonzeros > 0 and storage.pattern.nnz - nonzeros > allowed
    storage.dense_load = "cut" if lost else "hollow" if hollow else "fitted"


def _noticing_loads(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`Optimizer.load_state_dict` calls these on each parameter and its state. It has no global hook."""
    if (optimizer := torch_private.loading_optimizer()) is not None:
        _before_load[optimizer] = {"state": optimizer.state, "param_groups": optimizer.param_groups}
        torch_private.after_loads(optimizer, _settle)
    return method(*args, **kwargs)


for _method in (torch.Tensor.is_floating_point, torch.Tensor.to):
    override(_method)(partial(_noticing_loads, _method))


@torch.no_grad()
def _settle(optimizer: Optimizer) -> None:
    before = _before_load.pop(optimizer, None)
    if before is None:
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    try:
        restored = [(p, weight) for p in parameters if (weight := _under_runs_mask(optimizer, p)) is not None]
    except MaskError:
        vars(optimizer).update(before)
        raise
    for parameter, weight in restored:
        change_mask(parameter, weight._packed)
    unpacked = False
    for parameter in parameters:
        if isinstance(parameter, SparseTensor):
            convert_state(optimizer, parameter, partial(_packed_like, parameter))
        elif _masked_state(optimizer, parameter) is not None:
            convert_state(optimizer, parameter, lambda state: state.to_dense())
            unpacked = True
    if unpacked:
        discards.warn(
            "this optimizer state comes from a run with packed weights, but {} is dense, so training will "
            "regrow the pruned weights. To resume that run, call sparsetensor.sparsify before loading",
            "the model",
        )


def _masked_state(optimizer: Optimizer, parameter: torch.Tensor) -> SparseTensor | None:
    states = (state for _, state in _per_entry_state(optimizer, parameter) if isinstance(state, SparseTensor))
    return next((state for state in states if not state._packed.pattern.full), None)


def _under_runs_mask(optimizer: Optimizer, parameter: torch.Tensor) -> SparseTensor | None:
    """A parameter that has just loaded dense values, packed with the mask of its optimizer state."""
    if not isinstance(parameter, SparseTensor) or parameter._order is None:
        return None
    storage, state = parameter._packed, _masked_state(optimizer, parameter)
    if storage.dense_load is None or state is None:
        return None
    pattern = pattern_in(state, parameter.stride())
    weight = pack(parameter, pattern, parameter.stride())
    lost = (
        storage.dense_load == "cut" or weight._packed.values.count_nonzero() < storage.values.count_nonzero()
    )
    if lost and pattern is not storage.pattern:
        raise MaskError(
            f"the checkpoint was trained with another mask for {storage.describe()} than the model has, and "
            "its weights did not survive loading. Load them into a dense model (for Hugging Face, "
            "from_pretrained(checkpoint)), call sparsetensor.sparsify(model), and resume with that model"
        )
    return weight


def _packed_like(parameter: SparseTensor, state: torch.Tensor) -> torch.Tensor:
    """State with a mask of its own keeps it: the weights that go with it may be loaded next."""
    if isinstance(state, SparseTensor) and not state._packed.pattern.full:
        return state
    return pack(state, *gradient_layout(parameter))
