"""One microbatch through one rank's layers, forward and backward, from messages to messages."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..compat.torch_private import uncompiled
from .p2p import trees


class _Entry(torch.autograd.Function):
    """Starts a graph at received tensors. As leaves, they could not be changed in place by a first ReLU."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor], grads: list[Any]) -> Any:
        ctx.set_materialize_grads(False)
        ctx.grads = grads
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, None, None]:
        ctx.grads[:] = grads
        return None, None, None


def _caller(layer: nn.Module) -> Callable[[Any], Any]:
    """A tuple or a dict is spread over the arguments of a forward that takes several."""
    try:
        arguments = list(inspect.signature(uncompiled(layer).forward).parameters.values())
    except ValueError:
        return layer
    if len(arguments) == 1 and arguments[0].kind not in (
        arguments[0].VAR_POSITIONAL,
        arguments[0].VAR_KEYWORD,
    ):
        return layer
    return lambda x: layer(*x) if isinstance(x, tuple) else layer(**x) if isinstance(x, Mapping) else layer(x)


class Stage:
    def __init__(self, layers: Sequence[nn.Module], recompute: bool) -> None:
        self._calls = [_caller(layer) for layer in layers]
        # A layer that overwrites its input cannot be run on it again.
        self._recomputed = [recompute and not getattr(layer, "inplace", False) for layer in layers]

    def __call__(self, x: Any) -> Any:
        for call, recomputed in zip(self._calls, self._recomputed):
            if recomputed and torch.is_grad_enabled():
                tree, tensors = trees.flatten(x) if _is_plain(x) else (None, [])
                run = partial(_from_tensors, call, tree) if tensors else partial(call, x)
                x = checkpoint(run, *tensors, use_reentrant=False)
            else:
                x = call(x)
        return x


def _is_plain(x: Any) -> bool:
    """Whether it is rebuilt as it was. A checkpoint finds the device, and its generator, by its tensors."""
    if type(x) in (tuple, list, dict):
        return all(map(_is_plain, x.values() if isinstance(x, dict) else x))
    return x is None or isinstance(x, torch.Tensor | int | float | str)


def _from_tensors(call: Callable[[Any], Any], tree: Any, *tensors: torch.Tensor) -> Any:
    return call(trees.unflatten(tree, tensors))


class Flight:
    """What a stage keeps of a microbatch between its two passes."""

    def __init__(self) -> None:
        self._input_grads: list[torch.Tensor | None] = []
        self._outputs: list[torch.Tensor] = []

    def enter(self, message: Any) -> Any:
        """The input that the stage before sent."""
        x, wanted = message
        if not wanted:
            return x
        tree, tensors = trees.flatten(x)
        self._input_grads += [None] * len(wanted)
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        for index, tensor in zip(
            wanted, _Entry.apply(anchor, [tensors[i] for i in wanted], self._input_grads)
        ):
            tensors[index] = tensor
        return trees.unflatten(tree, tensors)

    def leave(self, output: Any) -> Any:
        """The message for the next stage: the output, and which of its tensors want a gradient."""
        tensors = trees.flatten(output)[1]
        wanted = [
            index for index, tensor in enumerate(tensors) if tensor.requires_grad and torch.is_grad_enabled()
        ]
        self._outputs = [tensors[index] for index in wanted]
        return output, wanted

    def backward(self, grads: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """From the gradients of the wanted outputs to those of the wanted inputs."""
        pairs = [
            (out, g.to(out.device)) for out, g in zip(self._outputs, grads, strict=True) if g is not None
        ]
        if pairs:
            with torch.autocast(pairs[0][0].device.type, enabled=False):
                torch.autograd.backward([out for out, _ in pairs], [grad for _, grad in pairs])
        return self._input_grads
