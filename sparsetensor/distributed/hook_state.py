"""The base of both communication hooks: gathering a bucket's kept entries, and counting the bytes sent."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from ..backends import backend_for
from ..model.agreement import check_same_patterns
from ..tensor import SparseTensor
from ..tensor.parameter import gradient_layout
from ..tensor.pattern import Pattern


class Segment(NamedTuple):
    """The range of a packed bucket that holds one parameter's gradient.

    Attributes:
        number: identifies the parameter, and is the same in every run.
        numel: the parameter's dense size.
        pattern: the kept entries of its gradient, or None if all are kept.
        length: how many values it has in the packed vector.
    """

    number: int
    numel: int
    pattern: Pattern | None
    length: int


class PackedBucket(NamedTuple):
    """The kept entries of one of DDP's buckets.

    Attributes:
        vector: the values of all segments, one segment after another.
        segments: one for each parameter, in the vector's order.
        restore: takes new values for the vector, and returns DDP's buffer with them in place.
    """

    vector: torch.Tensor
    segments: tuple[Segment, ...]
    restore: Callable[[torch.Tensor], torch.Tensor]


def gradient_pattern(parameter: torch.Tensor) -> Pattern | None:
    """Return the kept entries of the parameter's gradient, or None if all entries are kept."""
    if not isinstance(parameter, SparseTensor):
        return None
    pattern, _ = gradient_layout(parameter)
    return None if pattern.full else pattern


def _gather_kept_entries(buffer: torch.Tensor, segments: tuple[Segment, ...]) -> PackedBucket:
    """Pack a bucket that holds dense gradients, one parameter at a time."""
    # Choose the backend here, because a backend override does not reach the thread that runs `restore`.
    backend = backend_for(buffer.device)
    gradients = buffer.split([segment.numel for segment in segments])
    kept = [
        gradient if segment.pattern is None else segment.pattern.gather(gradient)[: segment.length]
        for segment, gradient in zip(segments, gradients)
    ]

    def restore(vector: torch.Tensor) -> torch.Tensor:
        for segment, gradient, values in zip(segments, gradients, vector.split([s.length for s in segments])):
            if segment.pattern is None:
                gradient.copy_(values)
            else:
                backend.scatter(F.pad(values, (0, 1)), segment.pattern, gradient, 0)
        return buffer

    return PackedBucket(torch.cat(kept), segments, restore)


class HookState:
    """The base class of the hooks' states. It packs buckets, averages them and counts their bytes."""

    def __init__(self, process_group: "dist.ProcessGroup | None" = None) -> None:
        self.process_group = process_group
        self.bytes_sent = 0
        self.bytes_dense = 0
        # Each key is the id of a tensor that DDP reduces. A segment is added only after all ranks have agreed
        # on its mask.
        self._segments: dict[int, Segment] = {}
        self._buckets_are_packed = False

    def _use_packed_buckets(
        self, parameters: Sequence[torch.Tensor], reduced: Sequence[torch.Tensor]
    ) -> None:
        """Expect all later buckets to be packed already. This is a collective.

        `reduced` has the tensor that DDP reduces for each parameter: the `BucketProxy.tensor` of a packed
        parameter, or a dense parameter itself.
        """
        patterns = [gradient_pattern(parameter) for parameter in parameters]
        check_same_patterns(parameters, patterns, self.process_group)
        self._buckets_are_packed = True
        self._segments = {
            id(tensor): Segment(number, parameter.numel(), pattern, tensor.numel())
            for number, (parameter, pattern, tensor) in enumerate(zip(parameters, patterns, reduced))
        }

    def _pack(self, bucket: dist.GradBucket) -> PackedBucket:
        """Return the bucket's kept entries. If none is pruned, no copy is made."""
        buffer, parameters = bucket.buffer(), bucket.parameters()
        if buffer.is_sparse:
            raise RuntimeError("this hook cannot reduce torch.sparse gradients: drop sparse=True")
        if not self._buckets_are_packed:
            self._check_masks(parameters)
        segments = tuple(self._segments[id(parameter)] for parameter in parameters)
        self.bytes_dense += sum(segment.numel for segment in segments) * buffer.itemsize
        if sum(segment.length for segment in segments) == buffer.numel():
            return PackedBucket(buffer, segments, lambda new: buffer if new is buffer else buffer.copy_(new))
        return _gather_kept_entries(buffer, segments)

    def _check_masks(self, parameters: Sequence[torch.Tensor]) -> None:
        """Compare masks with the other ranks, if any of these parameters is new or has a new mask."""
        patterns = [gradient_pattern(p) for p in parameters]
        known = [self._segments.get(id(p)) for p in parameters]
        if all(old is not None and old.pattern is pattern for old, pattern in zip(known, patterns)):
            return
        check_same_patterns(parameters, patterns, self.process_group)
        for parameter, pattern, old in zip(parameters, patterns, known):
            number = len(self._segments) if old is None else old.number
            numel = parameter.numel()
            self._segments[id(parameter)] = Segment(number, numel, pattern, pattern.nnz if pattern else numel)

    def _average(
        self, bucket: PackedBucket, *, wire_dtype: torch.dtype | None
    ) -> torch.futures.Future[torch.Tensor]:
        """Start to average the bucket over all ranks, in `wire_dtype` if that is narrower than its own.

        The values are divided first, so that a 16-bit sum overflows only if the mean does.
        """
        sent = bucket.vector.div_(dist.get_world_size(self.process_group))
        if wire_dtype is not None and wire_dtype.itemsize < sent.itemsize:
            sent = sent.to(wire_dtype)
        self.bytes_sent += sent.nbytes

        def restore(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
            done.value()  # Raises if a peer has died.
            return bucket.restore(sent)

        return dist.all_reduce(sent, group=self.process_group, async_op=True).get_future().then(restore)
