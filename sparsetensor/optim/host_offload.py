"""`HostOffload`, which keeps master values and optimizer state in host memory and steps them there."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..base import staging
from ..base.arguments import check_count
from ..compat.ddp_private import UnscalingOptimizer
from ..model.flat_state import MASK_DIGEST_KEY, InnerParameter, State, can_be_repacked
from ..tensor import SparseTensor
from ..tensor.geometry import order_of
from . import host_state, trial
from .core import Group, StepResult, WrappingOptimizer
from .host_state import stored_values

_MASTER = "master"
_ADVICE = (
    "it cuts weights into buckets, and stores one float of state per value. If the optimizer takes a "
    "weight's norm or quantizes its state, use OnValues. Otherwise, give it the model's parameters directly"
)

# The new state that one step has produced for each parameter, by the state's key.
_Updates = dict[torch.Tensor, dict[str, object]]


class _Chunk(NamedTuple):
    """A range of one parameter's stored values."""

    parameter: torch.Tensor
    part: slice


class _Bucket(NamedTuple):
    """The chunks of one parameter group that are stepped together.

    Attributes:
        chunks: the ranges of values.
        on_host: the weights and the gradients of each chunk, in host memory.
        events: CUDA events that complete when the copies to the host have finished.
    """

    chunks: list[_Chunk]
    on_host: list[tuple[torch.Tensor, torch.Tensor]]
    events: list[torch.cuda.Event]


class HostOffload(WrappingOptimizer, UnscalingOptimizer):
    """Runs any elementwise optimizer on the host, with float32 master values and packed state.

    The device keeps only the weights and gradients, usually in 16 bits. `param_groups` hold the model's own
    parameters, so schedulers, clipping and GradScaler work as usual. Dense parameters are offloaded too.
    A step changes nothing if any gradient holds inf or NaN. Each parameter's state has its master values
    under "master".

    Args:
        params: parameters or parameter groups.
        optimizer: an optimizer's class, such as `torch.optim.AdamW`.
        bucket_size: how many values are copied and stepped at a time.
        max_grad_norm: if given, the gradients are clipped to this 2-norm, in float32 and after unscaling.
        **options: the arguments of `optimizer`, such as `lr`.

    Attributes:
        skipped_steps: how many steps did nothing because a gradient held inf or NaN.

    Raises:
        TypeError: if `optimizer` is an instance, or a parameter is sharded or is a part of a larger tensor.
        ValueError: if the optimizer has quantized state, or is not elementwise (for example, LAMB).

    Example:
        >>> layer = st.sparsify(nn.Linear(4, 4, dtype=torch.bfloat16), {"weight": torch.eye(4)})
        >>> optimizer = st.optim.HostOffload(layer.parameters(), torch.optim.AdamW, lr=1e-3)
        >>> layer(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[layer.weight]["master"].dtype
        torch.float32
    """

    _PICKLED = (*WrappingOptimizer._PICKLED, "bucket_size", "max_grad_norm", "skipped_steps")

    def __init__(
        self,
        params: ParamsT,
        optimizer: type[Optimizer],
        *,
        bucket_size: int = 2**22,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        check_count(bucket_size, "bucket_size")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm!r}")
        self.bucket_size, self.max_grad_norm, self.skipped_steps = bucket_size, max_grad_norm, 0
        super().__init__(params, optimizer, options)

    def _state_device(self, parameter: torch.Tensor) -> torch.device:
        return torch.device("cpu")

    def _trial_mode(self) -> trial.Mode:
        make = partial(HostOffload, optimizer=self._optimizer, bucket_size=trial.BUCKET_SIZE, **self._options)
        return trial.Mode("HostOffload", make, advice=_ADVICE)

    def _check_parameter(self, parameter: torch.Tensor) -> None:
        has_gaps = order_of(parameter.shape, parameter.stride(), parameter.numel()) is None
        if type(parameter) not in (torch.Tensor, nn.Parameter, SparseTensor) or has_gaps:
            raise TypeError(
                f"HostOffload takes whole plain or packed parameters, not this {type(parameter).__name__}. "
                "To offload shards, use FSDP2's own CPUOffloadPolicy"
            )
        super()._check_parameter(parameter)

    def _copy_loaded_state(self, state: State, parameter: torch.Tensor) -> State:
        if MASK_DIGEST_KEY in state:
            raise ValueError("HostOffload cannot continue from quantized optimizer state: use OnValues")
        return super()._copy_loaded_state(state, parameter)

    def _update(self) -> None:
        groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
        factor = self._gradient_factor([parameter for _, parameters in groups for parameter in parameters])
        if factor is None:
            self.skipped_steps += 1
            return
        # Every chunk must start from the same step counters, so the new counters are stored only after all
        # chunks have been stepped.
        old_counters = self._stored_counters()
        new_counters: dict[Any, Any] = {}
        for group, parameters in groups:
            for parameter in parameters:
                self._prepare_state(parameter)
            updates: _Updates = {parameter: {} for parameter in parameters}
            options: Group = {}
            # `pairwise` fetches one bucket ahead, so that the next copy overlaps this bucket's step. The
            # empty bucket is the successor of the last one.
            for bucket, _ in pairwise(map(_fetch, [*self._buckets(parameters), []])):
                stepped = self._step_bucket(group, bucket, factor, old_counters, updates)
                (options,), new_counters = stepped.options, stepped.counters
            group.update(options)
            for parameter, update in updates.items():
                self.state[parameter].update(update)
            torch.autograd.graph.increment_version(parameters)
        self.state.update(new_counters)

    def _gradient_factor(self, parameters: list[torch.Tensor]) -> float | None:
        """Return the factor that unscales and clips the gradients, or None if any holds inf or NaN."""
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for parameter in parameters:
            assert parameter.grad is not None
            if parameter.grad.layout != torch.strided or parameter.is_complex():
                raise RuntimeError("HostOffload takes no torch.sparse or complex gradients")
            values = stored_values(parameter.grad, parameter)
            # Compute the norm in parts, because a reduction in another dtype may first copy its whole input
            # to that dtype.
            norms = (
                torch.linalg.vector_norm(p, dtype=host_state.host_dtype(p))
                for p in values.split(self.bucket_size)
            )
            by_device.setdefault(values.device, []).extend(norms)
        norms_on_host = [torch.stack(norms).cpu().double() for norms in by_device.values()]
        factor = 1 / self._loss_scale()
        norm = float(torch.cat(norms_on_host).norm()) * factor if norms_on_host else 0.0
        if not math.isfinite(norm) or self._scaler_found_overflow():
            return None
        return factor if self.max_grad_norm is None else factor * min(1.0, self.max_grad_norm / (norm + 1e-6))

    def _prepare_state(self, parameter: torch.Tensor) -> None:
        """Create missing master values, and convert state that a load or a new mask has made outdated."""
        state = self.state[parameter]
        if _MASTER not in state:
            state[_MASTER] = host_state.to_host_layout(parameter, parameter)
        for key, value in state.items():
            if _is_per_entry(key, value, parameter) and not host_state.has_host_layout(value, parameter):
                state[key] = host_state.to_host_layout(value, parameter)

    def _buckets(self, parameters: list[torch.Tensor]) -> Iterator[list[_Chunk]]:
        """Cut the parameters' stored values into lists of chunks, with `bucket_size` values in each."""
        chunks: list[_Chunk] = []
        room = self.bucket_size
        for parameter in parameters:
            start, length = 0, len(stored_values(parameter, parameter))
            while start < length:
                taken = min(room, length - start)
                chunks.append(_Chunk(parameter, slice(start, start + taken)))
                start, room = start + taken, room - taken
                if room == 0:
                    yield chunks
                    chunks, room = [], self.bucket_size
        if chunks:
            yield chunks

    def _step_bucket(
        self, group: Group, bucket: _Bucket, factor: float, counters: State, updates: _Updates
    ) -> StepResult:
        """Step one bucket, put its new state into `updates`, and start to copy its weights back."""
        for event in bucket.events:
            event.synchronize()
        masters = [
            self._inner_parameter(chunk, *on_host, factor)
            for chunk, on_host in zip(bucket.chunks, bucket.on_host)
        ]
        stepped = self._step_inner([(group, masters)], counters)
        for (master, _), (parameter, part), (weight, _) in zip(masters, bucket.chunks, bucket.on_host):
            update = updates[parameter]
            for key, value in stepped.states[master].items():
                if not can_be_repacked(value, master):
                    raise ValueError(
                        f"HostOffload cannot keep the state {key!r}, which is not one float per value"
                    )
                if isinstance(value, torch.Tensor) and value.shape == master.shape:
                    whole = self.state[parameter].get(key, update.get(key))
                    whole = update[key] = host_state.zeros_for(parameter) if whole is None else whole
                    # This is a no-op if the optimizer has updated the state in place.
                    stored_values(whole, parameter)[part].copy_(value)
                else:
                    update[key] = value
            weight.copy_(master)
            stored_values(parameter, parameter)[part].copy_(weight, non_blocking=parameter.is_cuda)
        return stepped

    def _inner_parameter(
        self, chunk: _Chunk, weight: torch.Tensor, grad: torch.Tensor, factor: float
    ) -> InnerParameter:
        """Return a chunk's master values, with its scaled gradient and its part of the state."""
        parameter, part = chunk
        state = {
            key: stored_values(value, parameter)[part]
            if _is_per_entry(key, value, parameter)
            else copy.deepcopy(value)
            for key, value in self.state[parameter].items()
        }
        master = state.pop(_MASTER)
        rounded = master.to(weight.dtype)
        if not torch.equal(rounded, weight):  # Other code has modified the weight since the last step.
            master.copy_(torch.where(rounded == weight, master, weight))
        master.grad = grad.to(master.dtype, copy=True)
        if factor != 1:
            master.grad.mul_(factor)
        return InnerParameter(master, state)


def _is_per_entry(key: str, value: object, parameter: torch.Tensor) -> bool:
    """Return whether a state entry has a value for each entry of the parameter, unlike a counter.

    For a 0-dim parameter, the counters have the parameter's shape too, so they are recognised by name.
    """
    if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
        return False
    return parameter.dim() > 0 or key not in ("step", "mu_product", "eta", "mu")


def _fetch(chunks: list[_Chunk]) -> _Bucket:
    """Start to copy the chunks' weights and gradients to the host, without waiting for the device."""
    on_host = []
    for parameter, part in chunks:
        assert parameter.grad is not None
        weight, grad = stored_values(parameter, parameter), stored_values(parameter.grad, parameter)
        on_host.append((staging.to_host(weight[part]), staging.to_host(grad[part])))
    events = staging.ready_events([chunk.parameter for chunk in chunks])
    return _Bucket(chunks, on_host, list(events.values()))
