"""`HostOffload`, which keeps master values and optimizer state in host memory and steps them there."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..base import staging
from ..base.arguments import check_count
from ..base.formats import check_version
from ..compat.ddp_private import UnscalingOptimizer
from ..tensor import SparseTensor, raw
from ..tensor.geometry import order_of
from . import host_state, trial
from .flat_state import can_follow
from .host_state import stored_values
from .wrapping import Loss, loss_from, options_of, parameters_by_key, sample_of

_FORMAT_VERSION = 1
_MASTER = "master"
_WAY_OUT = (
    "it cuts weights into buckets, and keeps a float of state for each value. For an optimizer that takes a "
    "weight's norm or quantizes its state, use OnValues. Give any other the model's parameters directly"
)

# The state that one step has made for each parameter, by name.
_Updates = dict[torch.Tensor, dict[str, object]]


class _Chunk(NamedTuple):
    """A range of one parameter's stored values."""

    parameter: torch.Tensor
    part: slice


class _Bucket(NamedTuple):
    """The chunks of one parameter group that are stepped together.

    Attributes:
        chunks: the ranges of values.
        on_host: a pair for each chunk, of its weights and its gradients in host memory.
        events: the copies to the host are complete when these have passed.
    """

    chunks: list[_Chunk]
    on_host: list[tuple[torch.Tensor, torch.Tensor]]
    events: list[torch.cuda.Event]


class HostOffload(UnscalingOptimizer):
    """Runs any elementwise optimizer on the host, with float32 master values and packed state.

    The device keeps only the weights and gradients, usually in 16 bits. `param_groups` hold the model's own
    parameters, so schedulers, clipping and GradScaler work as usual. Dense parameters are offloaded too.

    Args:
        params: parameters or parameter groups.
        optimizer: an optimizer's class, such as `torch.optim.AdamW`.
        bucket_size: how many values are copied and stepped at a time.
        max_grad_norm: clip the gradients' 2-norm to this, in float32 and after any loss scale is removed.
        **options: the arguments of `optimizer`, such as `lr`.

    Attributes:
        skipped_steps: how many steps did nothing because a gradient held inf or NaN.

    Raises:
        TypeError: if `optimizer` is an instance, or a parameter is sharded or is a part of a larger tensor.
        ValueError: if the optimizer has quantized state, or is not elementwise, as LAMB is not.

    Example:
        >>> layer = st.sparsify(nn.Linear(4, 4, dtype=torch.bfloat16), {"weight": torch.eye(4)})
        >>> optimizer = st.optim.HostOffload(layer.parameters(), torch.optim.AdamW, lr=1e-3)
        >>> layer(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[layer.weight]["master"].dtype
        torch.float32
    """

    def __init__(
        self,
        params: ParamsT,
        optimizer: type[Optimizer],
        *,
        bucket_size: int = 2**22,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        sample = sample_of(optimizer, options, "HostOffload")
        check_count(bucket_size, "bucket_size")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm!r}")
        self._optimizer, self._options = optimizer, options
        self.bucket_size, self.max_grad_norm, self.skipped_steps = bucket_size, max_grad_norm, 0
        super().__init__(params, sample.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, as for any optimizer.

        Args:
            param_group: the parameters under "params", with any options of their own.

        Raises:
            TypeError: if a parameter is sharded or is a part of a larger tensor.
            ValueError: if the optimizer is not elementwise under these options.
        """
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        for parameter in group["params"]:
            whole = order_of(parameter.shape, parameter.stride(), parameter.numel()) is not None
            whole = raw.is_whole(parameter) if isinstance(parameter, SparseTensor) else whole
            if type(parameter) not in (torch.Tensor, nn.Parameter, SparseTensor) or not whole:
                raise TypeError(
                    f"HostOffload takes whole plain or packed parameters, not this {type(parameter).__name__}"
                    ". To offload shards, use FSDP2's own CPUOffloadPolicy"
                )
        make = partial(HostOffload, optimizer=self._optimizer, bucket_size=trial.BUCKET_SIZE, **self._options)
        mode = trial.Mode("HostOffload", make, way_out=_WAY_OUT)
        trial.check_elementwise(self._optimizer, self._options, group, torch.device("cpu"), mode)
        self.param_groups.append(group)

    def __getstate__(self) -> dict[str, Any]:
        names = ("_optimizer", "_options", "bucket_size", "max_grad_norm", "skipped_steps")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """Return the usual state dict, with a format version and a `master` in each parameter's state."""
        return super().state_dict() | {"version": _FORMAT_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a stored state. None of it goes to the device or to 16 bits.

        Args:
            state_dict: what `state_dict` returned, on a HostOffload or on the plain optimizer.

        Raises:
            ValueError: if the state does not fit the parameters, or has a newer format.
        """
        check_version({"version": _FORMAT_VERSION} | state_dict, _FORMAT_VERSION, "HostOffload")
        owners = parameters_by_key(self, state_dict)
        loaded = {owners[key]: state for key, state in state_dict["state"].items() if key in owners}
        for parameter, state in loaded.items():
            for value in state.values():
                if isinstance(value, torch.Tensor) and value.dim() and value.shape != parameter.shape:
                    raise ValueError(
                        f"the state has shape {tuple(value.shape)}, not {tuple(parameter.shape)}"
                    )
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        for parameter, state in loaded.items():
            self.state[parameter] = {
                key: value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)
                for key, value in state.items()
            }

    @torch.no_grad()
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:  # type: ignore[override]
        """Update the parameters, or change nothing at all if any gradient holds inf or NaN.

        Args:
            closure: a function that computes the loss and the gradients. It is called first.

        Returns:
            What `closure` returned, or None without one.
        """
        loss = loss_from(closure)
        groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
        factor = self._gradient_factor([parameter for _, parameters in groups for parameter in parameters])
        if factor is None:
            self.skipped_steps += 1
            return loss
        for group, parameters in groups:
            for parameter in parameters:
                self._prepare_state(parameter)
            # Every chunk starts from the same counters, so new ones are stored only when all have stepped.
            updates: _Updates = {parameter: {} for parameter in parameters}
            options: dict[str, Any] = {}
            for bucket in _prefetched(map(_fetch, self._buckets(parameters))):
                options = self._step_bucket(group, bucket, factor, updates)
            group.update({key: value for key, value in options.items() if key != "params"})
            for parameter, update in updates.items():
                self.state[parameter].update(update)
            torch.autograd.graph.increment_version(parameters)
        return loss

    def _gradient_factor(self, parameters: list[torch.Tensor]) -> float | None:
        """Return the factor that unscales and clips the gradients, or None if any holds inf or NaN."""
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for parameter in parameters:
            assert parameter.grad is not None
            if parameter.grad.layout != torch.strided or parameter.is_complex():
                raise RuntimeError("HostOffload takes no torch.sparse or complex gradients")
            values = stored_values(parameter.grad, parameter)
            # It goes in parts, since a sum in another dtype may first make a copy in that dtype.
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
        """Make the master values if there are none, and convert state that a load or a new mask has left."""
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
        self, group: dict[str, Any], bucket: _Bucket, factor: float, updates: _Updates
    ) -> dict[str, Any]:
        """Step one bucket with a new inner optimizer, and start to copy its weights back.

        New state goes into `updates`. Returns the group's options as the inner optimizer left them.
        """
        for event in bucket.events:
            event.synchronize()
        masters = []
        for (parameter, part), (weight, grad) in zip(bucket.chunks, bucket.on_host):
            master = stored_values(self.state[parameter][_MASTER], parameter)[part]
            rounded = master.to(weight.dtype)
            if not torch.equal(rounded, weight):  # Someone has written to the weight since the last step.
                master.copy_(torch.where(rounded == weight, master, weight))
            master.grad = grad.to(master.dtype, copy=True)
            if factor != 1:
                master.grad.mul_(factor)
            masters.append(master)
        inner = self._optimizer([options_of(group) | {"params": masters}], **self._options)
        for master, (parameter, part) in zip(masters, bucket.chunks):
            for key, value in self.state[parameter].items():
                if not _is_per_entry(key, value, parameter):
                    inner.state[master][key] = copy.deepcopy(value)
                elif key != _MASTER:
                    inner.state[master][key] = stored_values(value, parameter)[part]
        inner.step()
        for master, (parameter, part), (weight, _) in zip(masters, bucket.chunks, bucket.on_host):
            for key, value in inner.state[master].items():
                if not can_follow(value, master):
                    raise ValueError(
                        f"HostOffload cannot keep the state {key!r}, which is not one float for each value"
                    )
                if isinstance(value, torch.Tensor) and value.shape == master.shape:
                    whole = self.state[parameter].get(key, updates[parameter].get(key))
                    whole = updates[parameter][key] = (
                        host_state.zeros_for(parameter) if whole is None else whole
                    )
                    stored_values(whole, parameter)[part].copy_(value)  # Free, if it was stepped in place.
                else:
                    updates[parameter][key] = value
            stored_values(parameter, parameter)[part].copy_(
                weight.copy_(master), non_blocking=parameter.is_cuda
            )
        return inner.param_groups[0]


def _is_per_entry(key: str, value: object, parameter: torch.Tensor) -> bool:
    """Return whether a piece of state has a value for each entry of the parameter, and is not a counter.

    The counters of a 0-dim parameter have its shape too, so there they are told by name.
    """
    if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
        return False
    return parameter.dim() > 0 or key not in ("step", "mu_product", "eta", "mu")


def _fetch(chunks: list[_Chunk]) -> _Bucket:
    """Start to copy the chunks' weights and gradients to the host, without waiting for the device."""

    def parts(tensors: list[Any]) -> list[torch.Tensor]:
        return [stored_values(tensor, chunk.parameter)[chunk.part] for tensor, chunk in zip(tensors, chunks)]

    parameters = [chunk.parameter for chunk in chunks]
    weights, grads = _to_host(parts(parameters)), _to_host(parts([p.grad for p in parameters]))
    return _Bucket(chunks, list(zip(weights, grads)), list(staging.ready_events(parameters).values()))


def _to_host(parts: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return flat tensors on the CPU. From CUDA this starts copies into one pinned buffer for each dtype.

    PyTorch rounds pinned blocks up to a power of two and keeps them, so one for each part would lock more.
    """
    lengths: dict[torch.dtype, list[int]] = {}
    for part in parts:
        if part.is_cuda:
            lengths.setdefault(part.dtype, []).append(len(part))
    places = {
        dtype: iter(torch.empty(sum(each), dtype=dtype, device="cpu", pin_memory=True).split(each))
        for dtype, each in lengths.items()
    }
    return [
        next(places[part.dtype]).copy_(part, non_blocking=True) if part.is_cuda else part.cpu()
        for part in parts
    ]


def _prefetched(buckets: Iterator[_Bucket]) -> Iterator[_Bucket]:
    """Yield each bucket once the next has been started, so that it travels while this one is stepped."""
    current = next(buckets, None)
    while current is not None:
        following = next(buckets, None)
        yield current
        current = following
