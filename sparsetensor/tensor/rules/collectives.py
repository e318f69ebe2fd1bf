"""The rule for `torch.distributed` collectives on a SparseTensor, such as DDP's initial broadcast.

Collectives send dense copies, because the other ranks may not have the same pattern. `scatter`, `gather`,
`all_gather` and `reduce_scatter` receive their tensors in a list of lists, where PyTorch's dispatcher does
not look for subclasses. Each of those four therefore gets an extra kernel that does look.
"""

from typing import Any

import torch

from ...compat.dispatcher_private import dispatch_on_nested_lists, op_name
from ...compat.torch_private import OpOverload, map_instances, tensors_in_tree
from ..checkpoint_loads import record_broadcast
from ..guards import lossy_writes
from ..subclass import SparseTensor
from ..tables import Args, Kwargs
from .fallback import DenseCopies


def collective(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run a collective on dense copies. If it writes to a packed tensor, wait for it and copy back."""
    name = op_name(op)
    filled, *_ = args
    # A collective whose name ends in "_" writes to its first argument, although its schema does not say so.
    targets = [t for t in tensors_in_tree(filled) if isinstance(t, SparseTensor) and name.endswith("_")]
    if targets and name.startswith("c10d::recv"):
        # Waiting for it here would deadlock two ranks that each post a receive and then send.
        raise RuntimeError("cannot receive into a SparseTensor: receive into a dense one, then copy_ it")
    copies = DenseCopies(op, targets)
    # Unlike ATen's ops, `scatter` and `all_gather` take lists of lists.
    result = copies.call(*map_instances(torch.Tensor, copies.dense_for, (args, kwargs)))
    if targets:
        boxed = result[-1] if isinstance(result, tuple) else result
        if (work := torch.distributed.Work.unbox(boxed)) is not None:
            work.wait()
        if not lossy_writes.dropping_is_expected():
            lossy_writes.report(copies.storages_dropping_nonzeros())
        copies.write_back()
    if name == "c10d::broadcast_":
        for target in targets:
            record_broadcast(target)
    return map_instances(torch.Tensor, copies.original, result)


if torch.distributed.is_available():
    for _name in ("scatter_", "gather_", "allgather_", "reduce_scatter_"):
        dispatch_on_nested_lists(getattr(torch.ops.c10d, _name).default, SparseTensor, collective)
