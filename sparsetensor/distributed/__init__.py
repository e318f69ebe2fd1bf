"""Data-parallel training that sends only kept values, or only the largest."""

from .fsdp import fully_shard
from .packed_hook import PackedState, packed_allreduce_hook
from .registration import register_comm_hook
from .topk_hook import TopKState, topk_hook

__all__ = [
    "PackedState",
    "TopKState",
    "fully_shard",
    "packed_allreduce_hook",
    "register_comm_hook",
    "topk_hook",
]
