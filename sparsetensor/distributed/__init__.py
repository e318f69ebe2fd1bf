"""Data-parallel training that sends only kept values."""

from .packed_hook import PackedState, packed_allreduce_hook

__all__ = ["PackedState", "packed_allreduce_hook"]
