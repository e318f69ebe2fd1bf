"""A DDP communication hook that all-reduces only the kept entries of each bucket."""

from typing import Any

import torch
import torch.distributed as dist

from ..base.formats import check_version
from ..compat.torch_private import never_compiled
from .hook_state import HookState

_FORMAT_VERSION = 1


class PackedState(HookState):
    """The state of `packed_allreduce_hook`. Use one for each DDP model.

    Args:
        process_group: the group that DDP was given, if it is not the default group.
        wire_dtype: torch.bfloat16 or torch.float16, to send and sum gradients in 16 bits.

    Attributes:
        bytes_sent: the bytes that this rank has handed to collectives so far.
        bytes_dense: the bytes that stock DDP would have handed over.
    """

    def __init__(
        self, process_group: "dist.ProcessGroup | None" = None, *, wire_dtype: torch.dtype | None = None
    ) -> None:
        if wire_dtype not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"wire_dtype must be torch.bfloat16, torch.float16 or None, not {wire_dtype!r}")
        super().__init__(process_group)
        self.wire_dtype = wire_dtype

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle. A group cannot be pickled: set `process_group` after loading."""
        counts = {"bytes_sent": self.bytes_sent, "bytes_dense": self.bytes_dense}
        return {"version": _FORMAT_VERSION, **counts, "wire_dtype": self.wire_dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state, _FORMAT_VERSION, "PackedState")
        PackedState.__init__(self, wire_dtype=state["wire_dtype"])
        self.bytes_sent, self.bytes_dense = state["bytes_sent"], state["bytes_dense"]


# DDP inspects this signature. The argument must be named `bucket`, and the annotations must be these exact
# objects, not strings.
@never_compiled
def packed_allreduce_hook(state: PackedState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Start to average a bucket's gradients, sending only kept entries and dense parameters.

    DDP calls it. The first backward pass checks that all ranks hold the same masks. `register_comm_hook`
    registers this hook too, and also packs the buckets themselves.

    Args:
        state: the PackedState that the hook was registered with.
        bucket: the gradients that DDP has ready.

    Returns:
        A future that holds the bucket's buffer, with the averages in place.

    Raises:
        MaskError: on every rank, if the ranks' masks differ.

    Example:
        >>> state = st.distributed.PackedState()
        >>> ddp.register_comm_hook(state, st.distributed.packed_allreduce_hook)  # doctest: +SKIP
    """
    if not isinstance(state, PackedState):
        raise TypeError("register the hook as ddp.register_comm_hook(PackedState(), packed_allreduce_hook)")
    return state._average(state._pack(bucket), wire_dtype=state.wire_dtype)
