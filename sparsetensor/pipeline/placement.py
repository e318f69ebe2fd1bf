"""Finding the device of this rank's stage, and making the rank and its channel use it."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import torch
from torch import nn

from ..base import staging
from .grid import Grid


class Placement(NamedTuple):
    """Where this rank's stage runs.

    Attributes:
        device: the stage's device.
        inputs_on_host: whether this is the first stage, or the previous stage runs on the CPU. If so, all
            inputs are moved to `device`. Otherwise, an input that was sent from the CPU is meant to stay on
            the CPU.
    """

    device: torch.device
    inputs_on_host: bool


def device_of(layers: Iterable[nn.Module]) -> torch.device | None:
    """Return the device of the layers' first parameter or buffer, or None if they have neither."""
    whole = nn.ModuleList(layers)
    return next((tensor.device for tensor in chain(whole.parameters(), whole.buffers())), None)


def place(grid: Grid, device: torch.device | None) -> Placement:
    """Select the stage's device for this thread and for the channel. This is a collective.

    `device` is None for a stage without parameters or buffers. Such a stage uses the rank's GPU if any other
    stage runs on a GPU.
    """
    any_on_gpu = grid.reduce(device is not None and device.type == "cuda", max)
    if device is None:
        device = torch.device("cuda" if any_on_gpu and torch.cuda.is_available() else "cpu")
    # The channel orders its own NCCL calls to avoid deadlock, but it cannot order them against the NCCL calls
    # of tensor parallelism. So with shards, messages go through host memory.
    grid.channel._use_device(device, through_host=grid.shards > 1)
    staging.select(grid.channel.device)
    # After this exchange every rank's channel is ready, so tensors on a GPU may be sent.
    on_host = grid.all_gather(device.type == "cpu")
    return Placement(grid.channel.device, inputs_on_host=grid.is_first or on_host[grid.neighbour(-1)])
