"""A DDP communication hook that all-reduces only the kept entries of each bucket."""

from typing import Any

import torch
import torch.distributed as dist

from ..backends import BucketPlan, backend_for
from ..tensor import SparseTensor
from ..tensor.parameter import gradient_layout
from ..tensor.pattern import Pattern
from ..torch_private import never_compiled
from .agreement import check_same_patterns

_FORMAT_VERSION = 1


class PackedState:
    """The state of `packed_allreduce_hook`. Use one for each DDP model.

    Args:
        process_group: the group that DDP was given, if not the default one.

    Attributes:
        bytes_sent: the bytes that this rank has handed to all-reduce so far.
        bytes_dense: the bytes that stock DDP would have handed over.
    """

    def __init__(self, process_group: "dist.ProcessGroup | None" = None) -> None:
        self.process_group = process_group
        self.bytes_sent = 0
        self.bytes_dense = 0
        # By the parameter's id: the digest of the pattern that all ranks were seen to hold for it.
        self._agreed: dict[int, bytes | None] = {}
        # By bucket index. DDP regroups its buckets after the first step, and a mask may change.
        self._plans: dict[int, tuple[list[Pattern | int], BucketPlan]] = {}

    def __getstate__(self) -> dict[str, int]:
        """The counts only. A process group cannot be stored: set `process_group` again after loading."""
        return {"version": _FORMAT_VERSION, "bytes_sent": self.bytes_sent, "bytes_dense": self.bytes_dense}

    def __setstate__(self, state: dict[str, int]) -> None:
        if state["version"] != _FORMAT_VERSION:
            raise ValueError(
                f"this PackedState was stored in format {state['version']!r}: upgrade sparsetensor"
            )
        PackedState.__init__(self)
        self.bytes_sent, self.bytes_dense = state["bytes_sent"], state["bytes_dense"]

    def _plan(self, bucket: Any) -> BucketPlan:
        parameters = bucket.parameters()
        patterns = [_pattern(parameter) for parameter in parameters]
        digests = {id(p): pattern.digest if pattern else None for p, pattern in zip(parameters, patterns)}
        if not digests.items() <= self._agreed.items():
            check_same_patterns(parameters, patterns, self.process_group)
            self._agreed.update(digests)
        contents = [pattern or parameter.numel() for parameter, pattern in zip(parameters, patterns)]
        index = bucket.index()
        if index not in self._plans or self._plans[index][0] != contents:
            self._plans[index] = contents, BucketPlan(contents, parameters[0].device)
        return self._plans[index][1]


def _pattern(parameter: torch.Tensor) -> Pattern | None:
    """The kept entries of the parameter's part of a bucket, or None if that is all of them."""
    if not isinstance(parameter, SparseTensor):
        return None
    pattern, _ = gradient_layout(parameter)
    return None if pattern.full else pattern


# DDP checks this signature: the name `bucket`, and annotations that are these very objects.
@never_compiled
def packed_allreduce_hook(state: PackedState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket's gradients, sending only kept entries and dense parameters. Asynchronous.

    Use it as `ddp.register_comm_hook(PackedState(), packed_allreduce_hook)`. The first backward checks
    that all ranks hold the same masks, and raises MaskError on every rank if they do not.
    """
    if not isinstance(state, PackedState):
        raise TypeError("register the hook as ddp.register_comm_hook(PackedState(), packed_allreduce_hook)")
    buffer = bucket.buffer()
    if buffer.is_sparse:
        raise RuntimeError("packed_allreduce_hook cannot reduce torch.sparse gradients: drop sparse=True")
    plan = state._plan(bucket)
    if plan.bucket_size != buffer.numel():
        raise RuntimeError(f"the bucket has {buffer.numel()} entries, but its parameters {plan.bucket_size}")
    backend = backend_for(buffer.device)
    nothing_pruned = plan.packed_size == plan.bucket_size
    packed = buffer if nothing_pruned else buffer.new_empty(plan.packed_size)
    state.bytes_sent += packed.nbytes
    state.bytes_dense += buffer.nbytes
    if not nothing_pruned and plan.packed_size > 0:
        backend.pack(buffer, plan, packed)
    packed.div_(dist.get_world_size(state.process_group))

    def unpack(reduced: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
        # Pruned positions of the bucket already hold zeros, from the masked gradients that filled it.
        values = reduced.value()[0]
        if not nothing_pruned and plan.packed_size > 0:
            backend.unpack(values, plan, buffer)
        return buffer

    return dist.all_reduce(packed, group=state.process_group, async_op=True).get_future().then(unpack)
