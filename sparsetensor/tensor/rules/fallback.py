"""The rule for any op: run it on dense copies, and write back those that it changed."""

from collections.abc import Iterable
from typing import Any

import torch

from ...compat.torch_private import OpOverload, op_name
from .. import discards, tally
from ..storage import PackedStorage
from ..subclass import SparseTensor, dense_copy, view_in
from ..tables import Args, Kwargs
from .arguments import map_tensors, tensors_in, written


class DenseCopies:
    """Plain stand-ins for the sparse arguments of one op.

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

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, SparseTensor):
            return tensor
        if id(tensor) not in self._copies:
            buffer = self._buffers.get(tensor._packed)
            copy = dense_copy(tensor) if buffer is None else view_in(buffer, tensor)
            if buffer is None and tensor.requires_grad and torch.is_grad_enabled():
                # Some kernels, such as torch.sparse.mm's, prepare for backward only if they see this.
                copy = copy.detach().requires_grad_()
            self._copies[id(tensor)] = copy
            self._copied.append(tensor)
        return self._copies[id(tensor)]

    def call(self, args: Iterable[Any], kwargs: Kwargs) -> Any:
        """Run the op on arguments that `stand_in` has been through."""
        tally.count(self._op, self._copied)
        return self._op(*args, **kwargs)

    def original(self, tensor: torch.Tensor) -> torch.Tensor:
        """The argument that a returned tensor stands in for, if any."""
        return next((target for target, copy in self._targets if copy is tensor), tensor)

    def losers(self) -> list[PackedStorage]:
        """The mask_locked storages that `write_back` would drop nonzeros from."""
        mask_locked = (item for item in self._buffers.items() if item[0].mask_locked)
        return [storage for storage, buffer in mask_locked if discards.would_discard(storage.pattern, buffer)]

    def write_back(self) -> None:
        for target, copy in self._targets:
            if copy.shape != target.shape:
                raise RuntimeError(
                    f"{op_name(self._op)} would resize a SparseTensor from {tuple(target.shape)} to "
                    f"{tuple(copy.shape)}: give it a dense tensor, such as tensor.to_dense()"
                )
        for storage, buffer in self._buffers.items():
            storage.write(buffer)


def fallback(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    targets = written(op, args, kwargs)
    copies = DenseCopies(op, targets)
    result = copies.call(map_tensors(copies.stand_in, args), map_tensors(copies.stand_in, kwargs))
    if not targets:
        return result
    if not discards.are_expected():
        discards.report(copies.losers())
    copies.write_back()
    if not tensors_in(result):  # Autograd counts a write only for ops that return what they wrote.
        torch.autograd.graph.increment_version(targets)
    return map_tensors(copies.original, result)
