"""The state of PyTorch's random number generators, which ranks that compute one model must share."""

import torch


def states(device: torch.device) -> list[torch.Tensor]:
    """Return the state of the host's generator, and then of the device's. No device is waited for."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


def restore(device: torch.device, stored: list[torch.Tensor]) -> None:
    """Give the generators what `states` has returned."""
    torch.set_rng_state(stored[0].clone())
    for state in stored[1:]:
        torch.get_device_module(device).set_rng_state(state.clone(), device)
