"""Saving and restoring the state of PyTorch's random number generators, so that ranks can share it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def states(device: torch.device) -> list[torch.Tensor]:
    """Return the states of the CPU's generator and of the device's. This does not synchronize the device."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def restore(device: torch.device, stored: list[torch.Tensor]) -> None:
    """Set the generators to the states that `states` returned."""
    torch.set_rng_state(stored[0].clone())
    for state in stored[1:]:
        torch.get_device_module(device).set_rng_state(state.clone(), device)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and of the current GPU for the block, and restore them afterwards."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed(seed)
        yield
