"""What SNIP and Wanda learn from running a few batches. The model and the generators stay as they were."""

import inspect
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..compat.torch_private import uncompiled
from .weights import is_huggingface_conv1d

Batch = TypeVar("Batch")

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _call_model(model: nn.Module, batch: object) -> object:
    """Call the model with a dict as keywords, a tuple or list as arguments, or anything else as it is."""
    if isinstance(batch, Mapping):
        return model(**batch)
    if not isinstance(batch, tuple | list):
        return model(batch)
    try:
        inspect.signature(model.forward).bind(*batch)
    except TypeError:
        raise TypeError(
            f"a batch has {len(batch)} parts, which the model's forward does not take. If one is the labels, "
            "give wanda `(x for x, _ in loader)`, and snip a loss_fn(model, batch)"
        ) from None
    except ValueError:  # Its forward has no signature.
        pass
    return model(*batch)


def _own_loss(model: nn.Module, batch: object) -> object:
    """Return the loss of a model that computes its own: its output, or the `loss` in that."""
    output = _call_model(model, batch)
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)


def _run_batches(
    model: nn.Module, batches: Iterable[Batch], run: Callable[[nn.Module, Batch], object]
) -> None:
    """Call `run` on each batch, outside DDP and compilation. Then restore the buffers and the generators."""
    if isinstance(batches, torch.Tensor | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be a list or a loader of batches, not a {type(batches).__name__}: pass [batch]"
        )
    while isinstance(model := uncompiled(model), DistributedDataParallel):
        model = model.module
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_cpu}
    device_type = next((device.type for device in devices), "cuda")
    count = 0
    try:
        with torch.random.fork_rng(devices, device_type=device_type):
            for batch in batches:
                run(model, batch)
                count += 1
    finally:
        for buffer, before in buffers:
            if buffer.shape == before.shape and not torch.equal(buffer, before):
                buffer.detach().copy_(before)
    if not count:
        raise ValueError("batches is empty, or an iterator that has been used up")


@torch.no_grad()
def squared_input_norms(
    model: nn.Module, weights: Mapping[str, torch.Tensor], batches: Iterable[object]
) -> dict[str, torch.Tensor]:
    """Return the sum of squares of each input feature over the batches, by the name of the layer's weight.

    Each has a shape that broadcasts to the weight. Only linear layers and convolutions that ran have one.
    """
    names = {id(weight): name for name, weight in weights.items()}
    sums: dict[str, torch.Tensor] = {}

    def add_squares(
        module: nn.Module, args: tuple[torch.Tensor, ...], kwargs: dict[str, torch.Tensor]
    ) -> None:
        name = names[id(module.weight)]
        weight = weights[name]
        x, *_ = *args, *kwargs.values()
        x = x.to(torch.promote_types(weight.dtype, torch.float32))
        if isinstance(module, _CONVOLUTIONS):
            x = x.movedim(1 - weight.dim(), -1)
        squares = torch.linalg.vector_norm(x.reshape(-1, x.shape[-1]), dim=0) ** 2
        if isinstance(module, _CONVOLUTIONS):
            squares = squares.view(module.groups, -1).repeat_interleave(len(weight) // module.groups, 0)
            squares = squares.view(*squares.shape, *[1] * (weight.dim() - 2))
        sums[name] = sums.get(name, 0) + (squares[:, None] if is_huggingface_conv1d(module) else squares)

    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            is_linear = isinstance(module, (nn.Linear, *_CONVOLUTIONS)) or is_huggingface_conv1d(module)
            if is_linear and id(module.weight) in names:
                stack.callback(module.register_forward_pre_hook(add_squares, with_kwargs=True).remove)
        model.eval()
        _run_batches(model, batches, _call_model)
    return sums


@contextmanager
def summed_gradients(
    model: nn.Module,
    weights: Mapping[str, torch.Tensor],
    batches: Iterable[Batch],
    loss_fn: Callable[[nn.Module, Batch], torch.Tensor] | None,
) -> Iterator[Callable[[str], torch.Tensor]]:
    """Yield a function that reads the named weight's gradient, summed over the batches.

    Each gradient goes to a temporary file as soon as it exists, so that only one is in memory.
    """
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{number}.npy") for number, name in enumerate(weights)}

        def read(name: str) -> torch.Tensor:
            weight = weights[name]
            if files[name].exists():
                return torch.from_numpy(np.load(files[name])).to(weight.device)
            return torch.zeros(
                weight.shape, dtype=torch.promote_types(weight.dtype, torch.float32), device=weight.device
            )

        def add_to_file(name: str, weight: torch.Tensor) -> None:
            grad, weight.grad = weight.grad, None
            if grad is not None:
                np.save(files[name], read(name).add_(grad.to_dense()).cpu().numpy())

        def differentiate(model: nn.Module, batch: Batch) -> None:
            loss = (loss_fn or _own_loss)(model, batch)
            if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise TypeError(
                    "snip needs a loss: pass a loss_fn(model, batch) that returns a scalar with a gradient"
                )
            loss.backward(inputs=list(weights.values()))

        with ExitStack() as stack, torch.enable_grad():
            for name, weight in weights.items():
                stack.callback(weight.requires_grad_, weight.requires_grad)
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.requires_grad_().grad = None
                stack.callback(weight.register_post_accumulate_grad_hook(partial(add_to_file, name)).remove)
            _run_batches(model, batches, differentiate)
        yield read
