"""Copies between host memory and a CUDA device, which wait for events and never for the whole device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch


def ready_events(tensors: Sequence[torch.Tensor]) -> dict[torch.device, torch.cuda.Event]:
    """Record an event on the current stream of each CUDA device that holds one of the tensors.

    When a device's event has passed, all that the caller has so far queued for those tensors is done.
    """
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    return {device: torch.cuda.current_stream(device).record_event() for device in devices}


@cache
def _side_stream_of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def side_stream(device: torch.device, after: torch.cuda.Event | None = None) -> Iterator[None]:
    """Run the block on a second CUDA stream, so that it does not hold up the caller's.

    Its work starts after the event `after`, and has ended when the block does. On other devices nothing
    changes.
    """
    if device.type != "cuda":
        yield
        return
    stream = _side_stream_of(device)
    if after is not None:
        stream.wait_event(after)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield
        stream.record_event().synchronize()


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor on the CPU.

    From CUDA this starts a copy into pinned memory, which is complete only when the current stream reaches
    it.
    """
    if not tensor.is_cuda:
        return tensor.cpu()
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)


def receive_buffer(
    length: int, dtype: torch.dtype, device: torch.device, *, cuda_aware: bool
) -> torch.Tensor:
    """Allocate the memory that a transport fills with a tensor that is bound for `device`.

    It is host memory, pinned if the device is CUDA, unless a `cuda_aware` transport can write to the device.
    """
    if not (cuda_aware and device.type == "cuda"):
        return torch.empty(length, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    with side_stream(device):  # A block from the caller's stream might still be in use.
        return torch.empty(length, dtype=dtype, device=device)


def to_device(buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a filled receive buffer on `device`, where the caller's stream may use it."""
    if buffer.is_cuda:
        buffer.record_stream(torch.cuda.current_stream(device))
    return buffer.to(device, non_blocking=device.type == "cuda")
