"""Running a microbatch through this rank's layers, and connecting autograd to the messages."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..compat.torch_private import uncompiled
from .options import PipelineOptions
from .p2p import trees
from .p2p.trees import Message, Tree

# What a stage sends forward: its output, and the indices of the output's tensors that need a gradient.
Activations = tuple[Message, list[int]]
# What the next stage sends back: a gradient for each of these tensors, or None if the loss does not depend on
# the tensor.
Gradients = list[torch.Tensor | None]


class _Context(Protocol):
    """The part of autograd's context that `_StartGraph` uses."""

    grads: Gradients

    def set_materialize_grads(self, value: bool) -> None: ...


class _StartGraph(torch.autograd.Function):
    """Starts an autograd graph at received tensors, and in backward stores their gradients in `grads`.

    Making the tensors leaves would be simpler, but then a first layer such as an in-place ReLU could not
    modify them. `anchor` is an empty tensor that requires a gradient, which makes autograd record the node.
    """

    @staticmethod
    def forward(
        ctx: _Context, anchor: torch.Tensor, tensors: list[torch.Tensor], grads: Gradients
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(value=False)
        ctx.grads = grads
        return tuple(tensors)

    @staticmethod
    def backward(ctx: _Context, *grads: torch.Tensor | None) -> tuple[None, None, None]:
        ctx.grads[:] = grads
        return None, None, None


def _layer_caller(layer: nn.Module) -> Callable[[Message], Message]:
    """Return a function that calls the layer on the previous layer's output.

    A tuple or a dict is unpacked if the layer's `forward` takes several arguments.
    """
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
    """Calls this rank's layers in order, each under an activation checkpoint if the options ask for that."""

    def __init__(self, layers: Sequence[nn.Module], options: PipelineOptions) -> None:
        self._calls = [_layer_caller(layer) for layer in layers]
        # A layer that overwrites its input cannot be run on it again.
        self._recomputed = [options.checkpoint and not getattr(layer, "inplace", False) for layer in layers]

    def __call__(self, x: Message) -> Message:
        for call, recomputed in zip(self._calls, self._recomputed):
            if recomputed and torch.is_grad_enabled():
                tree, tensors = trees.flatten(x) if _survives_flattening(x) else (None, [])
                run = partial(_call_with_tensors, call, tree) if tensors else partial(call, x)
                x = checkpoint(run, *tensors, use_reentrant=False)
            else:
                x = call(x)
        return x


def _survives_flattening(x: Message) -> bool:
    """Return whether `trees` would rebuild `x` with the same types.

    If so, the tensors of `x` are passed to `checkpoint` as arguments. It uses them to find the device whose
    random state it must restore.
    """
    if type(x) in (tuple, list, dict):
        return all(map(_survives_flattening, x.values() if isinstance(x, dict) else x))
    return x is None or isinstance(x, torch.Tensor | int | float | str)


def _call_with_tensors(call: Callable[[Message], Message], tree: Tree, *tensors: torch.Tensor) -> Message:
    return call(trees.unflatten(tree, tensors))


class MicrobatchGraph:
    """The inputs and outputs of a microbatch's autograd graph, kept between its two passes."""

    def __init__(self) -> None:
        self._input_grads: Gradients = []
        self._outputs: list[torch.Tensor] = []

    def enter(self, activations: Activations) -> Message:
        """Return the input that the previous stage has sent, as the start of this stage's graph."""
        x, needing_grad = activations
        if not needing_grad:
            return x
        tree, tensors = trees.flatten(x)
        self._input_grads += [None] * len(needing_grad)
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        for index, tensor in zip(
            needing_grad, _StartGraph.apply(anchor, [tensors[i] for i in needing_grad], self._input_grads)
        ):
            tensors[index] = tensor
        return trees.unflatten(tree, tensors)

    def leave(self, output: Message) -> Activations:
        """Keep the output as the end of the graph, and return the message for the next stage."""
        tensors = trees.tensors_in(output)
        needing_grad = [
            index for index, tensor in enumerate(tensors) if tensor.requires_grad and torch.is_grad_enabled()
        ]
        self._outputs = [tensors[index] for index in needing_grad]
        return output, needing_grad

    def backward(self, grads: Gradients) -> Gradients:
        """Run backward from the outputs' gradients, and return the gradients for the previous stage."""
        pairs = [
            (out, g.to(out.device)) for out, g in zip(self._outputs, grads, strict=True) if g is not None
        ]
        if pairs:
            outputs, output_grads = zip(*pairs)
            with torch.autocast(outputs[0].device.type, enabled=False):
                torch.autograd.backward(outputs, output_grads)
        return self._input_grads
