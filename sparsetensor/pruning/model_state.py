"""Context managers for running a model on calibration data without changing its state."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..compat.torch_private import uncompiled


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model without DDP and compilation around it."""
    while isinstance(model := uncompiled(model), DistributedDataParallel):
        model = model.module
    return model


@contextmanager
def preserve_state(model: nn.Module) -> Iterator[None]:
    """Restore the model's buffers and PyTorch's random number generators on exit."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with preserve_rng(model), without_hub_kernels(model):
            yield
    finally:
        for buffer, before in buffers:
            if buffer.shape == before.shape and not torch.equal(buffer, before):
                buffer.detach().copy_(before)


@contextmanager
def preserve_rng(model: nn.Module) -> Iterator[None]:
    """Restore the random number generators of the CPU and of the model's devices on exit."""
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_cpu}
    with torch.random.fork_rng(devices, device_type=next((device.type for device in devices), "cuda")):
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode and disable gradients, within this context.

    The attention fast path and inference mode are turned off, since both hide matrix products from hooks and
    dispatch modes.
    """
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        stack.callback(model.train, model.training)  # transformers chooses its kernels by this call.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(torch.inference_mode(mode=False))
        stack.enter_context(torch.no_grad())
        model.eval()
        yield


@contextmanager
def without_hub_kernels(model: nn.Module) -> Iterator[None]:
    """Temporarily turn off a Hugging Face model's hub kernels. Some accept one dtype and lack a backward."""
    with ExitStack() as stack:
        modules: Iterable[Any] = model.modules()
        for module in modules:
            if hasattr(type(module), "set_use_kernels") and module.use_kernels:
                stack.callback(module.set_use_kernels, True, mode=getattr(module, "kernels_mode", None))
                module.use_kernels = False
        yield
