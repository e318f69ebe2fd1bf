"""Distinguishes a copy that loads a checkpoint from any other write to a packed parameter.

Only loading a checkpoint may change a parameter's mask, or drop nonzeros of a frozen parameter. But a load
arrives as an ordinary `copy_`, so it is recognised in one of two ways:

- `Module.load_state_dict` runs load hooks, which a module gets with its first packed parameter.
- `torch.distributed.checkpoint` copies into an alias that `SparseTensor.__get_tensor_shard__` has marked.

A pickled module refers to the two hooks by this module's path, so they must stay importable from here.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..compat import torch_private
from .parameter_info import DenseLoad, ParameterInfo
from .storage import PackedStorage
from .view import PackedView, dense_copy

# For each storage, how many dense copies of it went to other ranks and have not been loaded yet.
_broadcasts: WeakKeyDictionary[PackedStorage, int] = WeakKeyDictionary()


def update_load_hooks(module: nn.Module) -> None:
    """Add the load hooks if the module directly owns a packed parameter, and otherwise remove them."""
    parameters = [p for p in nn.Module.parameters(module, recurse=False) if isinstance(p, PackedView)]
    for parameter in parameters:
        parameter._in_module = True
    if parameters:
        _add_load_hooks(module)
    else:
        torch_private.remove_load_hooks(module, before_load, after_load)


@cache
def watch_new_parameters() -> None:
    """Register a global hook that adds the load hooks to any module that is assigned a packed parameter."""
    nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)


def _on_new_parameter(module: nn.Module, name: str, parameter: torch.Tensor | None) -> None:
    if isinstance(parameter, PackedView):
        parameter._in_module = True
        _add_load_hooks(module)


def _add_load_hooks(module: nn.Module) -> None:
    if not torch_private.has_load_post_hook(module, after_load):
        torch_private.add_load_hooks(module, before_load, after_load)


def _own_infos(module: nn.Module) -> Iterator[ParameterInfo]:
    """Yield the `info` of each of the module's own packed parameters, once for each name that it has."""
    for _, parameter in nn.Module.named_parameters(module, recurse=False, remove_duplicate=False):
        if isinstance(parameter, PackedView) and parameter._packed.info is not None:
            yield parameter._packed.info


def before_load(module: nn.Module, state_dict: Mapping[str, object], *details: object) -> None:
    """Tell the module's packed parameters which state dict is about to be copied into them."""
    after_load(module)
    for info in _own_infos(module):
        info.awaited_loads += (state_dict,)


def after_load(module: nn.Module, *details: object) -> None:
    """Drop every parameter's reference to the state dict, even if the parameter was not loaded."""
    for parameter in nn.Module.parameters(module, recurse=False):
        if isinstance(parameter, PackedView):
            parameter._in_module = True  # `swap_tensors` may have cleared this flag during the load.
    for info in _own_infos(module):
        info.awaited_loads = ()


def is_being_loaded(parameter: PackedView) -> bool:
    """Return whether a running `load_state_dict` has yet to copy into this parameter."""
    return parameter._packed.info is not None and bool(parameter._packed.info.awaited_loads)


def claim_load(target: PackedView, source: torch.Tensor) -> bool:
    """Return whether `target.copy_(source)` loads a checkpoint.

    A load that `before_load` has announced counts once: this call removes the announcement.
    """
    info = target._packed.info
    if info and info.awaited_loads and any(entry is source for entry in info.awaited_loads[0].values()):
        info.awaited_loads = info.awaited_loads[1:]
        return True
    return target._receives_checkpoint


def dense_load_of(parameter: PackedView) -> DenseLoad | None:
    """Return how a dense checkpoint fitted the mask, if one was loaded and training has not started."""
    info = parameter._packed.info
    return None if info is None else info.dense_load


def forget_dense_load(parameter: PackedView) -> None:
    """Clear the record of a dense load, because the parameter has received values with their mask."""
    if parameter._packed.info is not None:
        parameter._packed.info.dense_load = None


def record_copy_outside_load(parameter: PackedView, source: PackedStorage) -> None:
    """Record that a packed tensor with another mask was copied into the parameter, which kept its mask.

    This happens when a checkpoint is loaded into a module without the load hooks, such as a TorchScript
    module. If the source has pruned entries that the parameter keeps, the next backward pass warns that those
    weights will regrow.
    """
    storage = parameter._packed
    if storage.info and not storage.values.is_meta and source.has_zero_background():
        kept = storage.pattern.gather(source.pattern.to(storage.values.device).mask().to(torch.bfloat16))
        if not kept[: storage.pattern.nnz].all():
            storage.info.dense_load = DenseLoad.WAS_SPARSER_THAN_THE_MASK


def record_broadcast(tensor: PackedView) -> None:
    """Remember that the other ranks have received this tensor without its mask."""
    if (storage := tensor._packed).info is None:
        _broadcasts[storage] = _broadcasts.get(storage, 0) + 1


def dense_if_broadcast(entry: torch.Tensor) -> torch.Tensor:
    """Return a checkpoint's entry as a dense tensor if it was broadcast, and otherwise unchanged.

    The other ranks received the entry without its mask. If this rank adopted the mask, the ranks would
    differ.
    """
    if not isinstance(entry, PackedView) or not _broadcasts.get(entry._packed):
        return entry
    _broadcasts[entry._packed] -= 1
    return dense_copy(entry)


def record_dense_load(parameter: PackedView, *, lost_nonzeros: bool) -> None:
    """Record how the dense checkpoint that the parameter has just loaded fitted the parameter's mask.

    Trainer and accelerate save weights dense, so the masks of the run are only in the optimizer state, which
    is loaded later. `guards/resuming.py` reads this record when that state arrives.
    """
    storage = parameter._packed
    if storage.info is None or storage.values.is_meta:
        return
    nonzeros = int(storage.values.count_nonzero())
    # An embedding's padding row is zero without being pruned, and so is a matrix that starts at zero.
    allowed_zeros = max(storage.pattern.nnz // 100, parameter.shape[-1] if parameter.dim() else 1)
    if lost_nonzeros:
        storage.info.dense_load = DenseLoad.LOST_NONZEROS
    elif nonzeros > 0 and storage.pattern.nnz - nonzeros > allowed_zeros:
        storage.info.dense_load = DenseLoad.WAS_SPARSER_THAN_THE_MASK
    else:
        storage.info.dense_load = DenseLoad.MATCHED_THE_MASK


# `torch.load(weights_only=True)` loads a whole model if the user has allowed its classes. The load hooks in
# that model must not make it fail.
torch.serialization.add_safe_globals([before_load, after_load, torch_private.WrappedHook])
