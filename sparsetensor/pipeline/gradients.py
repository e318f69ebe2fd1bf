"""Summing the gradients of all copies of a parameter: across replicas, and across stages that tie it."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import nn

from ..model.sharded import local_part, spread_like
from ..tensor import SparseTensor, raw
from ..tensor.geometry import compact_strides, flatten_in
from ..tensor.parameter import as_gradient, gradient_from_values, gradient_layout
from .grid import Grid
from .p2p.transport import AllReduce
from .ties import Tie, describe_layout

# A stage's gradients are reduced in about this many buckets, so that most of them are already being sent when
# the backward pass ends.
BUCKETS = 8
_MIN_BUCKET_BYTES, _MAX_BUCKET_BYTES = 2**18, 25 * 2**20


def _gradient_length(parameter: torch.Tensor) -> int:
    """Return how many values of the parameter's gradient this rank stores."""
    own = local_part(parameter)
    return gradient_layout(own)[0].slots if isinstance(own, SparseTensor) else own.numel()


def _flat_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """Return the stored values of the parameter's gradient, or zeros if it has none."""
    if parameter.grad is None:
        return torch.zeros(_gradient_length(parameter), dtype=parameter.dtype, device=parameter.device)
    own, grad = local_part(parameter), local_part(parameter.grad)
    if isinstance(own, SparseTensor):
        return raw.values(as_gradient(own, grad))
    return flatten_in(grad.to_dense(), compact_strides(own))


def _unflatten_gradient(parameter: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return a gradient for the parameter with these stored values. This inverts `_flat_gradient`."""
    own = local_part(parameter)
    if isinstance(own, SparseTensor):
        return spread_like(parameter, gradient_from_values(own, values))
    return spread_like(parameter, values.as_strided(own.shape, compact_strides(own)).detach())


def _buckets(parameters: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Group the parameters into buckets of one dtype and device, from the last layer back as in backward."""
    total = sum(_gradient_length(parameter) * parameter.itemsize for parameter in parameters)
    cap = min(max(total // BUCKETS, _MIN_BUCKET_BYTES), _MAX_BUCKET_BYTES)
    buckets: list[list[nn.Parameter]] = []
    room = 0
    for parameter in reversed(parameters):
        if room <= 0 or (parameter.dtype, parameter.device) != (buckets[-1][0].dtype, buckets[-1][0].device):
            buckets.append([])
            room = cap
        buckets[-1].append(parameter)
        room -= _gradient_length(parameter) * parameter.itemsize
    return buckets


class ParameterCopies:
    """Tracks which other ranks hold copies of this stage's parameters. Creating it is a collective.

    Attributes:
        all_reduces: an all-reduce for each set of stages that shares a parameter with this rank.
        bytes_reduced: the bytes that this rank has handed to these all-reduces.
    """

    def __init__(self, grid: Grid, stage: nn.Module, ties: Sequence[Tie]) -> None:
        self.grid, self._stage, self._ties = grid, stage, ties
        self.bytes_reduced = 0
        self._tied = {name: tuple(sorted(tie.stages)) for tie in ties for name in tie.names}
        transport = grid.channel._transport
        # The key is the stages that hold a parameter. All ranks start their all-reduces in this order.
        self.all_reduces: dict[tuple[int, ...], AllReduce] = {}
        shards = range(grid.shards)
        replicas = [
            sorted(grid.ranks([stage], shard=shard)) for stage in range(grid.stages) for shard in shards
        ]
        if grid.replicas > 1 and (all_reduce := transport.new_all_reduce(replicas)) is not None:
            self.all_reduces[grid.stage,] = all_reduce
        for stages in sorted({stages for stages in self._tied.values() if len(stages) > 1}):
            holders = [sorted(grid.ranks(stages, shard=shard)) for shard in shards]
            if (all_reduce := transport.new_all_reduce(holders)) is not None:
                self.all_reduces[stages] = all_reduce

    def holders(self, name: str) -> tuple[int, ...]:
        """Return the stages that hold the parameter of this name, in ascending order."""
        return self._tied.get(name, (self.grid.stage,))

    def held_by(self, stages: tuple[int, ...]) -> dict[str, nn.Parameter]:
        """Return the parameters that exactly these stages hold, with the same names and order on each."""
        if len(stages) == 1:
            return {name: p for name, p in self._stage.named_parameters() if self.holders(name) == stages}
        own = dict(self._stage.named_parameters(remove_duplicate=False))
        return {
            tie.names[0]: next(own[name] for name in tie.names if name in own)
            for tie in self._ties
            if self.holders(tie.names[0]) == stages
        }

    def layouts(self) -> dict[str, str]:
        """Describe each parameter that has copies, by name, for the ranks to compare."""
        return {
            self.grid.of_shard(repr(name)): describe_layout(p)
            for stages in self.all_reduces
            for name, p in self.held_by(stages).items()
        }

    def layout_digests(self) -> dict[str, str]:
        """Return digests of `layouts`, which are short enough to compare at every step."""
        return {
            self.grid.of_shard(f"the parameters of stages {stages}"): hashlib.sha256(
                "".join(map(describe_layout, self.held_by(stages).values())).encode()
            ).hexdigest()[:8]
            for stages in self.all_reduces
        }


class _Bucket(NamedTuple):
    """Parameters that the same stages hold, whose gradients are summed in one all-reduce."""

    stages: tuple[int, ...]
    parameters: list[nn.Parameter]


class _StartedBucket(NamedTuple):
    """A running all-reduce. After `wait`, `vector` holds the summed gradients and then the flags."""

    parameters: list[nn.Parameter]
    had_gradient: list[bool]
    vector: torch.Tensor
    wait: Callable[[], object]


class GradientReduction:
    """One step's all-reduces.

    A bucket's vector ends with a flag for each parameter, whose sum tells whether any copy had a gradient.
    """

    def __init__(self, copies: ParameterCopies) -> None:
        self._copies = copies
        self._waiting = deque(
            _Bucket(stages, bucket)
            for stages in copies.all_reduces
            for bucket in _buckets([p for p in copies.held_by(stages).values() if p.requires_grad])
        )
        self._started: deque[_StartedBucket] = deque()

    @contextmanager
    def without_accumulated(self) -> Iterator[None]:
        """Set the existing gradients aside during the block, and then add the new gradients to them.

        Gradients that earlier steps have accumulated are already summed over the ranks, and must not be
        summed again.
        """
        earlier = [(p, p.grad) for _, bucket in self._waiting for p in bucket if p.grad is not None]
        for parameter, _ in earlier:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, grad in earlier:
                new, parameter.grad = parameter.grad, grad
                if new is not None and parameter.grad is not None:
                    parameter.grad.add_(new)

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Wrap the last backward pass, and start each bucket, in order, when its gradients are final."""
        final: set[int] = set()
        own = (self._copies.grid.stage,)

        def on_gradient(parameter: torch.Tensor) -> None:
            if id(parameter) in final:
                raise RuntimeError(
                    "a parameter got two gradients in one backward pass, as under reentrant activation "
                    "checkpoints: pass use_reentrant=False"
                )
            final.add(id(parameter))
            while (
                self._waiting
                and self._waiting[0].stages == own
                and final.issuperset(map(id, self._waiting[0].parameters))
            ):
                self._start_next()

        with ExitStack() as stack:
            for parameter in (p for stages, bucket in self._waiting if stages == own for p in bucket):
                stack.callback(parameter.register_post_accumulate_grad_hook(on_gradient).remove)
            yield

    def start_rest(self) -> None:
        """Start the all-reduces that the last backward pass has not started, such as those of ties."""
        while self._waiting:
            self._start_next()

    @torch.no_grad()
    def _start_next(self) -> None:
        """Move the next bucket's gradients into one vector, with its flags, and start its all-reduce."""
        stages, bucket = self._waiting.popleft()
        transport = self._copies.grid.channel._transport
        had_gradient = [p.grad is not None for p in bucket]
        parts = list(map(_flat_gradient, bucket))
        flags = parts[0].new_ones(len(bucket))
        for index in (index for index, had in enumerate(had_gradient) if not had):
            flags[index : index + 1].zero_()
        vector = torch.cat([*parts, flags]).to(transport.reduction_dtype(flags.dtype))
        for parameter in bucket:
            parameter.grad = None
        self._copies.bytes_reduced += vector.nbytes
        wait = self._copies.all_reduces[stages](vector)
        self._started.append(_StartedBucket(bucket, had_gradient, vector, wait))

    def finish(self) -> None:
        """Wait for all the all-reduces, and make their sums the parameters' gradients."""
        while self._started:
            bucket, had_gradient, vector, wait = self._started.popleft()
            wait()
            *parts, flags = vector.split([*map(_gradient_length, bucket), len(bucket)])
            used_anywhere = had_gradient if all(had_gradient) else flags.tolist()
            for parameter, part, used in zip(bucket, parts, used_anywhere):
                if used:
                    parameter.grad = _unflatten_gradient(parameter, part.to(parameter.dtype, copy=True))
