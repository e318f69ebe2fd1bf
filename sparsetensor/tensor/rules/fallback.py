"""The rule for all remaining ops: run the op on dense copies, and write the modified copies back."""

from collections.abc import Iterable
from typing import Any

import torch

from ...compat.dispatcher_private import op_name
from ...compat.torch_private import OpOverload, tensors_in_tree
from .. import tally
from ..guards import lossy_writes
from ..guards.low_rank_writes import refuse_low_rank_change
from ..storage import PackedStorage
from ..subclass import SparseTensor
from ..tables import Args, Kwargs
from ..view import dense_copy, view_in
from .arguments import map_tensors, written_tensors


class DenseCopies:
    """The dense copies of one op's packed arguments. `targets` are the arguments that the op writes to.

    Views of a storage that will be written share one buffer, so they overlap as dense tensors would.
    """

    def __init__(self, op: OpOverload, targets: Iterable[torch.Tensor]) -> None:
        self._op = op
        self._buffers: dict[PackedStorage, torch.Tensor] = {}
        self._targets: list[tuple[SparseTensor, torch.Tensor]] = []
        for target in targets:
            if isinstance(target, SparseTensor):
                storage = target._packed
                if storage not in self._buffers:
                    self._buffers[storage] = storage.pattern.scatter(storage.values)
                self._targets.append((target, view_in(self._buffers[storage], target)))
        self._copies = {id(target): copy for target, copy in self._targets}
        self._copied = [target for target, _ in self._targets]

    def dense_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the dense copy of a packed argument, which is made once. Return other tensors unchanged."""
        if not isinstance(tensor, SparseTensor):
            return tensor
        if id(tensor) not in self._copies:
            buffer = self._buffers.get(tensor._packed)
            copy = dense_copy(tensor) if buffer is None else view_in(buffer, tensor)
            if buffer is None and tensor.requires_grad and torch.is_grad_enabled():
                # Some kernels, such as torch.sparse.mm's, prepare for backward only if an input needs a
                # gradient.
                copy = copy.detach().requires_grad_()
            self._copies[id(tensor)] = copy
            self._copied.append(tensor)
        return self._copies[id(tensor)]

    def call(self, args: Iterable[Any], kwargs: Kwargs) -> Any:
        """Run the op on arguments whose packed tensors `dense_for` has replaced."""
        tally.count(self._op, self._copied)
        return self._op(*args, **kwargs)

    def original(self, tensor: torch.Tensor) -> torch.Tensor:
        """If the op returned the dense copy of a target, return that target. Otherwise return `tensor`."""
        return next((target for target, copy in self._targets if copy is tensor), tensor)

    def storages_dropping_nonzeros(self) -> list[PackedStorage]:
        """Return the mask-locked storages that `write_back` would drop nonzeros from."""
        mask_locked = ((storage, buffer) for storage, buffer in self._buffers.items() if storage.mask_locked)
        return [
            storage for storage, buffer in mask_locked if lossy_writes.would_discard(storage.pattern, buffer)
        ]

    def refuse_low_rank_changes(self, storages: list[PackedStorage]) -> None:
        """Raise if the op has merged an adapter into a parameter that uses one of these storages."""
        for target, copy in self._targets:
            if target._packed in storages and copy.shape == target.shape:
                refuse_low_rank_change(target, copy)

    def write_back(self) -> None:
        """Copy the op's results from the dense copies back into the packed targets."""
        for target, copy in self._targets:
            if copy.shape != target.shape:
                raise RuntimeError(
                    f"{op_name(self._op)} would resize a SparseTensor from {tuple(target.shape)} to "
                    f"{tuple(copy.shape)}: give it a dense tensor, such as tensor.to_dense()"
                )
        for storage, buffer in self._buffers.items():
            storage.write(buffer)


def fallback(op: OpOverload, args: Args, kwargs: Kwargs, *, loads_checkpoint: bool = False) -> Any:
    """Run the op on dense copies, which `sparsetensor.fallbacks` counts, and write back its targets."""
    targets = written_tensors(op, args, kwargs)
    copies = DenseCopies(op, targets)
    result = copies.call(map_tensors(copies.dense_for, args), map_tensors(copies.dense_for, kwargs))
    if not targets:
        return result
    if not lossy_writes.dropping_is_expected():
        dropping = copies.storages_dropping_nonzeros()
        if not loads_checkpoint:
            copies.refuse_low_rank_changes(dropping)
        lossy_writes.report(dropping, loads_checkpoint=loads_checkpoint)
    copies.write_back()
    # Autograd bumps the version only for ops that return the written tensor.
    if next(tensors_in_tree(result), None) is None:
        torch.autograd.graph.increment_version(targets)
    return map_tensors(copies.original, result)
