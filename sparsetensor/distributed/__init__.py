"""Data-parallel training that sends only kept values, or only the largest."""

import torch

__all__ = [
    "PackedState",
    "TopKState",
    "fully_shard",
    "packed_allreduce_hook",
    "register_comm_hook",
    "topk_hook",
]

if torch.distributed.is_available():
    from .fsdp import fully_shard
    from .packed_hook import PackedState, packed_allreduce_hook
    from .registration import register_comm_hook
    from .topk_hook import TopKState, topk_hook
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ImportError(
                f"sparsetensor.distributed.{name} needs torch.distributed, and this torch was built without "
                "it: install a build that has it, or train in one process"
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
