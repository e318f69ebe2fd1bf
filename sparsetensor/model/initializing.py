"""Initializing some modules of a model that was built on the meta device, without allocating the others."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

# Initializes the parameters and buffers of one module in place, like a function for `Module.apply`.
Initializer = Callable[[nn.Module], object]
# Every byte of a blank tensor has this value, which makes a float NaN.
_UNWRITTEN = 255


def default_initializer(model: nn.Module) -> Initializer:
    """Return the model's own initializer: a transformers model's `_init_weights`, or `reset_parameters`."""
    # A model may contain others, such as a vision tower. The innermost one that has an initializer wins.
    inherited: dict[nn.Module, Any] = {
        module: outer._init_weights
        for outer in model.modules()
        if hasattr(outer, "_init_weights")
        for module in outer.modules()
    }

    def initialize(module: nn.Module) -> None:
        if module in inherited:
            inherited[module](module)
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()

    return initialize


@contextmanager
def blank_tensors(
    modules: Iterable[tuple[str, nn.Module]], device: torch.device
) -> Iterator[dict[int, torch.Tensor]]:
    """Give each of the named modules blank tensors in place of its own, for the caller to initialize.

    The blank tensors are whole, even for a sharded parameter. Afterwards the modules have their own tensors
    again, and the yielded dict has the new contents of those that are on the meta device, by their id. A tied
    parameter gets the contents that its first module had.

    Raises:
        ValueError: nothing was written to a tensor that is on the meta device.
    """
    originals = [
        (path, module, name, tensor)
        for path, module in modules
        for name, tensor in chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    ]
    initialized: dict[int, torch.Tensor] = {}
    try:
        for _, module, name, tensor in originals:
            blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            _bytes_of(blank).fill_(_UNWRITTEN)
            setattr(module, name, nn.Parameter(blank) if isinstance(tensor, nn.Parameter) else blank)
        with torch.no_grad():
            yield initialized
        for path, module, name, tensor in originals:
            if tensor.is_meta and id(tensor) not in initialized:
                initialized[id(tensor)] = new = getattr(module, name).detach()
                if new.numel() and _bytes_of(new).min() == _UNWRITTEN:
                    raise ValueError(
                        f"nothing initialized {f'{path}.{name}'.lstrip('.')!r}. Give its "
                        f"{type(module).__name__} a reset_parameters method that fills it, or pass `init`"
                    )
    finally:
        for _, module, name, tensor in originals:
            setattr(module, name, tensor)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)
