"""Data parallelism and tensor parallelism for packed models.

- DDP: `registration.py` is the entry point. `packed_hook.py` all-reduces only the kept values, and
  `topk_hook.py` sends only the largest gradient entries. `packed_buckets.py` shrinks DDP's buckets.
- FSDP2: `fsdp.py` shards the kept values.
- Tensor parallelism: `tensor_parallel.py` has the styles for `parallelize_module`.
"""

from typing import TYPE_CHECKING

import torch

__all__ = [
    "ColwiseParallel",
    "PackedState",
    "RowwiseParallel",
    "TopKState",
    "fully_shard",
    "materialize",
    "packed_allreduce_hook",
    "register_comm_hook",
    "topk_hook",
]

if torch.distributed.is_available():
    from .fsdp import fully_shard
    from .materializing import materialize
    from .packed_hook import PackedState, packed_allreduce_hook
    from .registration import register_comm_hook
    from .topk_hook import TopKState, topk_hook
if TYPE_CHECKING:
    from .tensor_parallel import ColwiseParallel, RowwiseParallel


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not torch.distributed.is_available():
        raise ImportError(
            f"sparsetensor.distributed.{name} needs torch.distributed, and this torch was built without "
            "it: install a build that has it, or train in one process"
        )
    from . import tensor_parallel  # PyTorch's DTensor takes a second to import.

    return getattr(tensor_parallel, name)
