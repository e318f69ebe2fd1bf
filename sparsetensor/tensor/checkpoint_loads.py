"""Telling a copy that loads a checkpoint from any other write to a packed parameter.

Only a load may change the parameter's mask, or drop nonzeros of a frozen one. `Module.load_state_dict`
announces its copies through hooks, which every module with a packed parameter gets. A distributed checkpoint
copies into the alias that `SparseTensor.__get_tensor_shard__` has marked.

A pickled module names the two hooks by this module's path, so they must stay importable from here.
"""

from collections.abc import Iterator, Mapping
from functools import cache

import torch
from torch import nn

from ..compat import torch_private
from .storage import DenseLoad, PackedStorage
from .view import PackedView, dense_copy


def update_load_hooks(module: nn.Module) -> None:
    """Give the module the hooks if it has a packed parameter of its own, and otherwise take them away."""
    parameters = [p for p in nn.Module.parameters(module, recurse=False) if isinstance(p, PackedView)]
    for parameter in parameters:
        parameter._in_module, parameter._packed.may_lack_load_hooks = True, False
    if parameters:
        _add_load_hooks(module)
    else:
        torch_private.remove_load_hooks(module, before_load, after_load)


@cache
def watch_new_parameters() -> None:
    """From now on, give the hooks to any module that is assigned a packed parameter."""
    nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)


def _on_new_parameter(module: nn.Module, name: str, parameter: torch.Tensor | None) -> None:
    if isinstance(parameter, PackedView):
        parameter._in_module, parameter._packed.may_lack_load_hooks = True, False
        _add_load_hooks(module)


def _add_load_hooks(module: nn.Module) -> None:
    if not torch_private.has_load_post_hook(module, after_load):
        torch_private.add_load_hooks(module, before_load, after_load)


def _own_storages(module: nn.Module) -> Iterator[PackedStorage]:
    """Yield the storage of each of the module's own packed parameters, once for each name that it has."""
    for _, parameter in nn.Module.named_parameters(module, recurse=False, remove_duplicate=False):
        if isinstance(parameter, PackedView):
            yield parameter._packed


def before_load(module: nn.Module, state_dict: Mapping[str, object], *details: object) -> None:
    """Tell the module's packed parameters which state dict is about to be copied into them."""
    after_load(module)
    for storage in _own_storages(module):
        storage.awaited_loads += (state_dict,)
        storage.may_lack_load_hooks = False


def after_load(module: nn.Module, *details: object) -> None:
    """Let go of the state dict, also for a parameter that it had no entry for."""
    for parameter in nn.Module.parameters(module, recurse=False):
        if isinstance(parameter, PackedView):
            parameter._in_module, parameter._packed.awaited_loads = True, ()  # The load may have swapped it.


def claim_load(target: PackedView, source: torch.Tensor) -> bool:
    """Return whether `target.copy_(source)` loads a checkpoint. An announced load can be claimed once."""
    storage = target._packed
    if storage.awaited_loads and any(entry is source for entry in storage.awaited_loads[0].values()):
        storage.awaited_loads = storage.awaited_loads[1:]
        return True
    return target._receives_checkpoint


def note_unannounced_copy(parameter: PackedView, source: PackedStorage) -> None:
    """Remember that a packed tensor with another mask was copied into the parameter, which kept its own.

    That is all that a load into a TorchScript module shows of itself, since scripting drops the hooks. If the
    source has pruned what the parameter keeps, the next backward pass says that it will regrow.
    """
    storage = parameter._packed
    if storage.of_parameter and not storage.values.is_meta and source.has_zero_background():
        kept = storage.pattern.gather(source.pattern.to(storage.values.device).mask().to(torch.bfloat16))
        if not kept[: storage.pattern.nnz].all():
            storage.dense_load = DenseLoad.WAS_SPARSER_THAN_THE_MASK


def note_broadcast(tensor: PackedView) -> None:
    """Remember that the other ranks have received this tensor without its mask."""
    if not tensor._packed.of_parameter:
        tensor._packed.unclaimed_broadcasts += 1


def as_other_ranks_have_it(entry: torch.Tensor) -> torch.Tensor:
    """Return a checkpoint's entry dense if it was broadcast, so that no rank takes a mask from it alone."""
    if not isinstance(entry, PackedView) or not entry._packed.unclaimed_broadcasts:
        return entry
    entry._packed.unclaimed_broadcasts -= 1
    return dense_copy(entry)


def note_dense_load(parameter: PackedView, *, lost_nonzeros: bool) -> None:
    """Remember how the dense checkpoint that the parameter has just loaded fitted its mask.

    Trainer and accelerate store weights dense, so only the optimizer's state, which comes later, knows the
    masks of the run. `interop/resuming.py` then reads this note.
    """
    storage = parameter._packed
    if storage.values.is_meta:
        return
    nonzeros = int(storage.values.count_nonzero())
    # An embedding's padding row is zero without being pruned, and so is a matrix that starts at zero.
    allowed_zeros = max(storage.pattern.nnz // 100, parameter.shape[-1] if parameter.dim() else 1)
    if lost_nonzeros:
        storage.dense_load = DenseLoad.LOST_NONZEROS
    elif nonzeros > 0 and storage.pattern.nnz - nonzeros > allowed_zeros:
        storage.dense_load = DenseLoad.WAS_SPARSER_THAN_THE_MASK
    else:
        storage.dense_load = DenseLoad.MATCHED_THE_MASK


# `torch.load(weights_only=True)` opens a model whose classes the user allows. Our hooks must not stop it.
torch.serialization.add_safe_globals([before_load, after_load, torch_private.WrappedHook])
