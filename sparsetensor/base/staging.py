"""Between host buffers and a CUDA device. It waits for events, never for the whole device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch


def ready_events(tensors: Sequence[torch.Tensor]) -> dict[torch.device, torch.cuda.Event]:
    """For each CUDA device among them: the point at which the caller's stream has written them."""
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    return {device: torch.cuda.current_stream(device).record_event() for device in devices}


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def side_stream(device: torch.device, after: torch.cuda.Event | None = None) -> Iterator[None]:
    """Work in the block does not hold up the caller's stream, and has ended when the block does."""
    if device.type != "cuda":
        yield
        return
    stream = _stream_of(device)
    if after is not None:
        stream.wait_event(after)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield
        stream.record_event().synchronize()


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """From CUDA, into pinned memory, and complete only once the current stream gets there."""
    if not tensor.is_cuda:
        return tensor.cpu()
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)


def receive_buffer(length: int, dtype: torch.dtype, device: torch.device, direct: bool) -> torch.Tensor:
    """Memory for a transport to fill, for a tensor that is bound for this device."""
    if not (direct and device.type == "cuda"):
        return torch.empty(length, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    with side_stream(device):  # A block from the caller's stream might still be in use.
        return torch.empty(length, dtype=dtype, device=device)


def to_device(buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
    """On the device, for the caller's stream."""
    if buffer.is_cuda:
        buffer.record_stream(torch.cuda.current_stream(device))
    return buffer.to(device, non_blocking=device.type == "cuda")
