"""Dividing each batch among the ranks of a data-parallel run. One process is a run with one rank."""

import atexit
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import distributed
from ..pruning.batches import example_count, examples, tensors_in
from .checkpoints import fingerprint, is_same

Value = TypeVar("Value")


class Ranks:
    """The ranks of the default process group, which is started here if torchrun launched the program."""

    def __init__(self, device: torch.device) -> None:
        if dist.is_available() and dist.is_torchelastic_launched() and not dist.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        self.rank, self.count = (
            (dist.get_rank(), dist.get_world_size())
            if dist.is_available() and dist.is_initialized()
            else (0, 1)
        )
        # Numbers on the host travel through gloo, so that exchanging them does not wait for a GPU.
        self._host_group: Any = dist.new_group(backend="gloo") if self.count > 1 else None

    def wrap(self, module: nn.Module) -> nn.Module:
        """Return the module under DDP with the packed hook, or as it is in one process."""
        if self.count == 1:
            return module
        ddp = DistributedDataParallel(module, broadcast_buffers=False, find_unused_parameters=True)
        distributed.register_comm_hook(ddp)
        return ddp

    def check_batch(self, batch: object) -> None:
        """Raise unless every rank has this batch, and can get an example of it."""
        if self.count == 1:
            return
        self.check_same(fingerprint(tensors_in(batch)), "batches, without a DistributedSampler")
        if (count := example_count(batch)) and count < self.count:
            raise ValueError(
                f"{self.count} ranks divide each batch, so a batch needs that many examples, not {count}"
            )

    def check_same(self, number: float, what: str) -> None:
        numbers = self.from_each(number)
        if not is_same(max(numbers), min(numbers)):
            raise ValueError(f"every rank must get the same {what}")

    def from_first(self, value: Value) -> Value:
        """Return rank 0's value on every rank."""
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, 0, self._host_group)
        return values[0]

    def from_each(self, value: Value) -> list[Value]:
        """Return every rank's value on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self._host_group)
        return values

    def share(self, batch: object) -> tuple[object, float]:
        """Return this rank's examples, and the factor that makes the ranks' mean loss the batch's loss."""
        if self.count == 1:
            return batch, 1.0
        if (total := example_count(batch)) is None:
            raise ValueError("a batch cannot be divided among the ranks: its tensors differ in their length")
        own = len(range(self.rank, total, self.count))
        # A rank without an example must still take part in the step, so it runs one that does not count.
        return examples(
            batch, slice(self.rank, None, self.count) if own else slice(1)
        ), own * self.count / total

    def maximum(self, numbers: Sequence[float]) -> list[float]:
        return [max(column) for column in zip(*self.from_each(numbers))]

    def mean(self, number: float) -> float:
        return sum(self.from_each(number)) / self.count
