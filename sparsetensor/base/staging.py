"""Asynchronous copies between CPU memory and a CUDA device, for messages between ranks and host offload.

The copies wait for CUDA events, and never synchronize the whole device.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch


def select(device: torch.device) -> None:
    """Make a CUDA device the calling thread's current one. Every thread starts on the first GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def ready_events(tensors: Sequence[torch.Tensor]) -> dict[torch.device, torch.cuda.Event]:
    """Record an event on the current stream of each CUDA device that holds one of the tensors.

    When a device's event completes, all the work that the caller has queued for those tensors is done.
    """
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    return {device: torch.cuda.current_stream(device).record_event() for device in devices}


@cache
def _side_stream_of(device: torch.device, purpose: Hashable) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def side_stream(
    device: torch.device, after: torch.cuda.Event | None = None, *, purpose: Hashable
) -> Iterator[None]:
    """Run the block on a separate CUDA stream, so that it does not block the caller's stream.

    Each `purpose` has its own stream. The block's GPU work starts after the event `after`, and is complete
    when the block exits. For a device that is not CUDA, the block just runs.
    """
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(stream := _side_stream_of(device, purpose)):
        if after is not None:
            stream.wait_event(after)
        yield
        stream.record_event(torch.cuda.Event(blocking=True)).synchronize()  # Sleeps instead of spinning.


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor on the CPU.

    For a CUDA tensor this only queues a copy into pinned memory. Wait for the current stream before reading
    it.
    """
    if not tensor.is_cuda:
        return tensor.cpu()
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)


def receive_buffer(length: int, dtype: torch.dtype, device: torch.device, *, direct: bool) -> torch.Tensor:
    """Allocate the buffer into which a transport receives a tensor that is meant for `device`.

    The buffer is on the CUDA device if the transport is `direct`, which means that it can write to GPU
    memory. Otherwise the buffer is in CPU memory, which is pinned if the device is CUDA.
    """
    if not (direct and device.type == "cuda"):
        return torch.empty(length, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    with side_stream(device, purpose="receive"):  # Memory from the caller's stream might still be in use.
        return torch.empty(length, dtype=dtype, device=device)


def to_device(buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a filled receive buffer on `device`, where the caller's stream may use it."""
    if buffer.is_cuda:
        buffer.record_stream(torch.cuda.current_stream(device))
    return buffer.to(device, non_blocking=device.type == "cuda")
