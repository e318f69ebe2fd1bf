"""`HostOffload`: master values and optimizer state in host memory, stepped there a bucket at a time."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ..base import staging
from ..base.arguments import check_count
from ..base.formats import check_version
from ..tensor import SparseTensor
from ..tensor.geometry import order_of
from . import host_state
from .host_state import stored_values

_FORMAT_VERSION = 1
_MASTER = "master"
# These look at a parameter's shape, or at all of it at once.
_NOT_ELEMENTWISE = ("Adafactor", "LBFGS", "Muon", "SparseAdam")


class _Chunk(NamedTuple):
    parameter: torch.Tensor
    part: slice


class _Bucket(NamedTuple):
    """Chunks of one parameter group, their weights and gradients on the host, and the copies' events."""

    chunks: list[_Chunk]
    copies: list[tuple[torch.Tensor, torch.Tensor]]
    arrivals: list[Any]


class HostOffload(Optimizer):
    """Any elementwise optimizer, with float32 master values and its state packed in host memory.

    The device keeps only the weights and gradients, usually in 16 bits. `param_groups` hold the model's own
    parameters, so schedulers, clipping and GradScaler work as usual. Dense parameters are offloaded too.

    Args:
        params: parameters or parameter groups.
        optimizer: an optimizer's class, such as `torch.optim.AdamW`. `options` are its arguments.
        bucket_size: how many values are copied and stepped at a time.
        max_grad_norm: clip the gradients' 2-norm to this, in float32 and after any loss scale is removed.

    Attributes:
        skipped_steps: how many steps did nothing because a gradient held inf or NaN.
    """

    # GradScaler then leaves unscaling to `step`, which it cannot do itself for float16 gradients.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        optimizer: type[Optimizer],
        *,
        bucket_size: int = 2**22,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
            raise TypeError(
                "HostOffload takes an optimizer's class, such as torch.optim.AdamW, not an instance"
            )
        if optimizer.__name__ in _NOT_ELEMENTWISE:
            raise ValueError(f"{optimizer.__name__} is not elementwise, so it cannot be stepped in buckets")
        check_count(bucket_size, "bucket_size")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive, not {max_grad_norm!r}")
        self._optimizer, self._options = optimizer, options
        self.bucket_size, self.max_grad_norm, self.skipped_steps = bucket_size, max_grad_norm, 0
        super().__init__(params, optimizer([torch.zeros(1, device="cpu")], **options).defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for parameter in self.param_groups[-1]["params"]:
            whole = order_of(parameter.shape, parameter.stride(), parameter.numel()) is not None
            whole = parameter._order is not None if isinstance(parameter, SparseTensor) else whole
            if type(parameter) not in (torch.Tensor, nn.Parameter, SparseTensor) or not whole:
                self.param_groups.pop()
                raise TypeError(
                    f"HostOffload takes whole plain or packed parameters, not this {type(parameter).__name__}"
                    ". Under FSDP2, use its own CPUOffloadPolicy"
                )

    def __getstate__(self) -> dict[str, Any]:
        names = ("_optimizer", "_options", "bucket_size", "max_grad_norm", "skipped_steps")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """The usual form, with each parameter's `master` among its state, and a format version."""
        return super().state_dict() | {"version": _FORMAT_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of the plain optimizer. Nothing goes to the device or to 16 bits."""
        check_version({"version": _FORMAT_VERSION} | state_dict, _FORMAT_VERSION, "HostOffload")
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        loaded = {
            p: state_dict["state"][key] for key, p in zip(keys, parameters) if key in state_dict["state"]
        }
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
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """One step, or none at all if any gradient holds inf or NaN."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
        factor = self._gradient_factor([parameter for _, parameters in groups for parameter in parameters])
        if factor is None:
            self.skipped_steps += 1
            return loss
        for group, parameters in groups:
            for parameter in parameters:
                self._fit_state(parameter)
            # Every chunk starts from the same counters, so new ones are kept aside until all have stepped.
            updates: dict[Any, dict[str, Any]] = {parameter: {} for parameter in parameters}
            options: dict[str, Any] = {}
            for bucket in _one_ahead(map(_fetch, self._buckets(parameters))):
                options = self._step_bucket(group, bucket, factor, updates)
            group.update({key: value for key, value in options.items() if key != "params"})
            for parameter, update in updates.items():
                self.state[parameter].update(update)
            torch.autograd.graph.increment_version(parameters)
        return loss

    def _gradient_factor(self, parameters: list[torch.Tensor]) -> float | None:
        """What unscales and clips the gradients. None after an overflow."""
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for parameter in parameters:
            assert parameter.grad is not None
            if parameter.grad.layout != torch.strided or parameter.is_complex():
                raise RuntimeError("HostOffload takes no torch.sparse or complex gradients")
            values = stored_values(parameter.grad, parameter)
            # In parts, since a sum in another dtype may first make a copy in that dtype.
            norms = (
                torch.linalg.vector_norm(p, dtype=host_state.host_dtype(p))
                for p in values.split(self.bucket_size)
            )
            by_device.setdefault(values.device, []).extend(norms)
        norms_on_host = [torch.stack(norms).cpu().double() for norms in by_device.values()]
        scale = getattr(self, "grad_scale", None)
        factor = 1.0 if scale is None else 1 / float(scale)
        norm = float(torch.cat(norms_on_host).norm()) * factor if norms_on_host else 0.0
        if not math.isfinite(norm) or getattr(self, "found_inf", False):
            return None
        return factor if self.max_grad_norm is None else factor * min(1.0, self.max_grad_norm / (norm + 1e-6))

    def _fit_state(self, parameter: torch.Tensor) -> None:
        """After a load or a change of mask."""
        state = self.state[parameter]
        if _MASTER not in state:
            state[_MASTER] = host_state.converted(parameter, parameter)
        for key, value in state.items():
            if _is_per_entry(key, value, parameter) and not host_state.fits(value, parameter):
                state[key] = host_state.converted(value, parameter)

    def _buckets(self, parameters: list[torch.Tensor]) -> Iterator[list[_Chunk]]:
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
        self, group: dict[str, Any], bucket: _Bucket, factor: float, updates: dict[Any, dict[str, Any]]
    ) -> dict[str, Any]:
        """Returns the group's options as the optimizer left them."""
        for arrival in bucket.arrivals:
            arrival.synchronize()
        masters = []
        for (parameter, part), (weight, grad) in zip(bucket.chunks, bucket.copies):
            master = stored_values(self.state[parameter][_MASTER], parameter)[part]
            rounded = master.to(weight.dtype)
            if not torch.equal(rounded, weight):  # Someone has written to the weight since the last step.
                master.copy_(torch.where(rounded == weight, master, weight))
            master.grad = grad.to(master.dtype, copy=True)
            if factor != 1:
                master.grad.mul_(factor)
            masters.append(master)
        options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        inner = self._optimizer([options | {"params": masters}], **self._options)
        for master, (parameter, part) in zip(masters, bucket.chunks):
            for key, value in self.state[parameter].items():
                if not _is_per_entry(key, value, parameter):
                    inner.state[master][key] = copy.deepcopy(value)
                elif key != _MASTER:
                    inner.state[master][key] = stored_values(value, parameter)[part]
        inner.step()
        for master, (parameter, part), (weight, _) in zip(masters, bucket.chunks, bucket.copies):
            for key, value in inner.state[master].items():
                if isinstance(value, torch.Tensor) and value.shape == master.shape:
                    whole = self.state[parameter].get(key, updates[parameter].get(key))
                    whole = updates[parameter][key] = (
                        host_state.new_state(parameter) if whole is None else whole
                    )
                    stored_values(whole, parameter)[part].copy_(value)  # Free, if it was stepped in place.
                else:
                    updates[parameter][key] = value
            stored_values(parameter, parameter)[part].copy_(weight.copy_(master), non_blocking=True)
        return inner.param_groups[0]


def _is_per_entry(key: str, value: Any, parameter: torch.Tensor) -> bool:
    """A 0-dim parameter's counters have its shape too, so there they are told by name."""
    if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
        return False
    return parameter.dim() > 0 or key not in ("step", "mu_product", "eta", "mu")


def _fetch(chunks: list[_Chunk]) -> _Bucket:
    """Start copying to the host. Only the transfers' own events are waited for, not the device."""

    def to_host(tensor: Any, chunk: _Chunk) -> torch.Tensor:
        return staging.to_host(stored_values(tensor, chunk.parameter)[chunk.part])

    copies = [(to_host(chunk.parameter, chunk), to_host(chunk.parameter.grad, chunk)) for chunk in chunks]
    arrivals = staging.ready_events([chunk.parameter for chunk in chunks])
    return _Bucket(chunks, copies, list(arrivals.values()))


def _one_ahead(buckets: Iterator[_Bucket]) -> Iterator[_Bucket]:
    """So that the next bucket travels while this one is stepped."""
    current = next(buckets, None)
    while current is not None:
        following = next(buckets, None)
        yield current
        current = following
