"""A DDP communication hook that sends only each bucket's largest entries (top-k with error feedback).

Each rank adds its gradient to a residual, and selects the k largest entries of the sum. The ranks all-gather
the selected values and indices, and add them up. The other entries stay in the residual for later steps.
`selection.py` selects the entries, and `residuals.py` stores the residuals.
"""

import math
from typing import Any, Literal

import torch
import torch.distributed as dist

from ..backends.positions import index_dtype
from ..base.arguments import check_choice, check_count
from ..base.formats import check_version
from ..compat.torch_private import never_compiled
from .hook_state import HookState, PackedBucket
from .residuals import Residuals, SelectionGroup
from .selection import METHODS, Feedback

_FORMAT_VERSION = 1


class TopKState(HookState):
    """The state of `topk_hook`. Use one for each DDP model. It differs between ranks.

    Args:
        density: the fraction of each bucket's entries to send. In a packed model, only kept entries count.
        process_group: the group that DDP was given, if it is not the default group.
        warmup_steps: the number of initial steps in which all entries are sent.
        method: "threshold" finds the largest entries without a sort. "exact", by `torch.topk`, and "random"
            are for comparison.
        scaler: the run's GradScaler, which lets the residuals survive a change of the loss scale. Without it,
            an overflow resets the residuals.

    Attributes:
        steps: the number of backward passes that have been reduced.
        bytes_sent: the bytes that this rank has handed to collectives so far.
        bytes_dense: the bytes that stock DDP would have handed over.

    Example:
        >>> state = st.distributed.TopKState(density=0.01, warmup_steps=100)
        >>> st.distributed.register_comm_hook(ddp, state)  # doctest: +SKIP
    """

    def __init__(
        self,
        density: float = 0.001,
        process_group: "dist.ProcessGroup | None" = None,
        *,
        warmup_steps: int = 0,
        method: Literal["threshold", "exact", "random"] = "threshold",
        scaler: "torch.amp.GradScaler | None" = None,
    ) -> None:
        if isinstance(density, bool) or not isinstance(density, int | float) or not 0 < density <= 1:
            raise ValueError(f"density is the fraction to send, above 0 and at most 1, not {density!r}")
        check_count(warmup_steps, "warmup_steps", least=0)
        check_choice(method, "method", list(METHODS))
        super().__init__(process_group)
        self.density, self.warmup_steps = float(density), int(warmup_steps)
        self.method, self.scaler = method, scaler
        self.steps = 0
        self._residuals = Residuals()
        # Whether this step keeps the old residuals, as a scalar on the device. None means True.
        self._keep_residuals: torch.Tensor | None = None
        # Whether a loaded state was saved right after a step that overflowed.
        self._loaded_overflow = False

    def state_dict(self) -> dict[str, Any]:
        """Return copies of this rank's residuals and counts, for `torch.save`. Settings are not included."""
        overflowed = self._loaded_overflow or any(
            group.overflowed for group in self._residuals.groups.values()
        )
        return {
            "version": _FORMAT_VERSION,
            "rank": self._rank_and_size(),
            "counts": (self.steps, self.bytes_sent, self.bytes_dense),
            "overflowed": overflowed,
            **self._residuals.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a stored state.

        Args:
            state: what `state_dict` returned on this rank, in a run with as many ranks.

        Raises:
            ValueError: if `state` is from another rank, has a newer format, or is not from a TopKState.
        """
        check_version(state, _FORMAT_VERSION, "TopKState")
        if "residuals" not in state:
            raise ValueError("this is not the stored state of a TopKState")
        if None not in (state["rank"], self._rank_and_size()) and state["rank"] != self._rank_and_size():
            raise ValueError(
                "this TopKState was stored by rank {} of {}, and this is rank {} of {}: ".format(
                    *state["rank"], *self._rank_and_size() or ()
                )
                + "each rank saves and loads its own. On another number of ranks, start with a new one"
            )
        self._residuals, self._loaded_overflow = Residuals.from_state_dict(state), state["overflowed"]
        self.steps, self.bytes_sent, self.bytes_dense = state["counts"]

    def __getstate__(self) -> dict[str, Any]:
        """Return what a pickle stores. Set `process_group` and `scaler` again after loading."""
        settings = {"density": self.density, "warmup_steps": self.warmup_steps, "method": self.method}
        return {**self.state_dict(), "rank": None, "settings": settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state, _FORMAT_VERSION, "TopKState")
        TopKState.__init__(self, **state["settings"])
        self.load_state_dict(state)

    def _rank_and_size(self) -> tuple[int, int] | None:
        """Return this rank's number and the number of ranks, or None without a process group."""
        group = self.process_group
        return (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else None

    def _start_step(self, device: torch.device) -> None:
        """Decide whether this step keeps the residuals.

        A GradScaler changes the loss scale after an overflow. Without `scaler`, the residuals are still in
        the old scale, so they must be dropped.
        """
        overflowed = torch.full((), self._loaded_overflow, device=device)
        for group in self._residuals.groups.values():
            overflowed |= group.overflowed.to(device)
        self._keep_residuals = ~overflowed if self.scaler is None else None
        self._loaded_overflow = False

    def _select(self, group: SelectionGroup, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the values to send, loss-scaled and divided by the world size, and their indices."""
        one = group.residual.new_ones(())
        scale = one if self.scaler is None else self.scaler.scale(one).to(one.dtype)
        keep = one if self._keep_residuals is None else self._keep_residuals.to(one)
        rank, world = self._rank_and_size() or (0, 1)
        seed = hash((self.steps, rank, group.segments[0].number)) % 2**63
        values, indices, overflowed = METHODS[self.method](
            gradient,
            Feedback(group.residual, keep, 1 / scale),
            math.ceil(self.density * len(gradient)),
            torch.Generator(gradient.device).manual_seed(seed),
        )
        # Send NaN after an overflow, so that every rank sees it even if the entry was not selected.
        return torch.where(overflowed, torch.nan, values * (scale / world)), indices

    def _exchange(self, bucket: PackedBucket) -> torch.futures.Future[torch.Tensor]:
        """Select the bucket's entries, and start to gather and sum the selections of all ranks."""
        vector, world = bucket.vector, dist.get_world_size(self.process_group)
        groups, chosen = [], []
        for segments in self._residuals.split(bucket.segments):
            group = self._residuals.group(segments, vector)
            positions = None if segments == bucket.segments else _positions(bucket, group)
            if len(group.residual):
                values, indices = self._select(group, vector if positions is None else vector[positions])
                groups.append(group)
                chosen.append((values, indices if positions is None else positions[indices]))
        values, indices = (torch.cat(parts) for parts in zip(*chosen))
        indices = indices.to(index_dtype(len(vector)))
        message = torch.cat([values.view(torch.int32), indices.view(torch.int32)])
        gathered = message.new_empty(world, len(message))
        self.bytes_sent += message.nbytes

        def add_up(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
            done.value()  # Raises if a peer has died.
            # This callback runs on a stream from a pool, not on the stream that allocated these tensors.
            if vector.is_cuda:
                for tensor in (gathered, vector):
                    tensor.record_stream(torch.cuda.current_stream(vector.device))
            boundary = values.nbytes // 4
            value_words = gathered[:, :boundary].clone(memory_format=torch.contiguous_format)
            index_words = gathered[:, boundary:].clone(memory_format=torch.contiguous_format)
            all_values = value_words.view(values.dtype).to(vector.dtype)
            all_indices = index_words.view(indices.dtype)
            for group in groups:
                torch.logical_not(all_values.isfinite().all(), out=group.overflowed)
            vector.zero_()
            for rank in range(world):  # One rank at a time, so that all ranks round identically.
                vector.index_add_(0, all_indices[rank], all_values[rank])
            return bucket.restore(vector)

        # Gather into one tensor. Given a list, NCCL would gather into its own buffer and then copy each
        # rank's part. Newer versions of torch call this function `all_gather_single`, and deprecate the other
        # name.
        all_gather: Any = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        gathering = all_gather(gathered.view(-1), message, group=self.process_group, async_op=True)
        return gathering.get_future().then(add_up)


def _positions(bucket: PackedBucket, group: SelectionGroup) -> torch.Tensor:
    """Return the positions of a group's entries in the bucket's vector."""
    everything = torch.arange(len(bucket.vector), device=bucket.vector.device)
    parts = dict(zip(bucket.segments, everything.split([segment.length for segment in bucket.segments])))
    return torch.cat([parts[segment] for segment in group.segments])


# DDP inspects this signature. The argument must be named `bucket`, and the annotations must be these exact
# objects, not strings.
@never_compiled
def topk_hook(state: TopKState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Start to average each rank's largest entries of a bucket, and keep the others for its next gradient.

    DDP calls it. The model may be dense or packed.

    Args:
        state: the TopKState that the hook was registered with.
        bucket: the gradients that DDP has ready.

    Returns:
        A future that holds the bucket's buffer, which is zero wherever no rank sent an entry.

    Example:
        >>> state = st.distributed.TopKState(density=0.001)
        >>> ddp.register_comm_hook(state, st.distributed.topk_hook)  # doctest: +SKIP
    """
    if not isinstance(state, TopKState):
        raise TypeError("register the hook as ddp.register_comm_hook(TopKState(density=0.001), topk_hook)")
    packed = state._pack(bucket)
    if bucket.index() == 0:
        state._start_step(packed.vector.device)
    sends_all = state.steps < state.warmup_steps or len(packed.vector) == 0
    future = state._average(packed, wire_dtype=None) if sends_all else state._exchange(packed)
    if bucket.is_last():
        state.steps += 1
        state._residuals.end_step()
    return future
