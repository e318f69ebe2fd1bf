"""Backward calls with a SparseTensor argument, such as `torch.autograd.grad(loss, model.parameters())`.

Such a call goes through `__torch_function__`, which would run the whole backward pass with overrides
disabled. But users' hooks need the overrides, and activation checkpointing must take the same shortcuts when
it recomputes. So each function is called again with `__torch_function__` enabled. To avoid infinite
recursion, a packed output is replaced with a dense copy, and a packed input with its gradient edge.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ...compat.torch_private import with_torch_function
from ..subclass import SparseTensor
from ..tables import override

_Tensors = Iterable[torch.Tensor]


def _as_tuple(tensors: torch.Tensor | _Tensors) -> tuple[torch.Tensor, ...]:
    return (tensors,) if isinstance(tensors, torch.Tensor) else tuple(tensors)


def _dense_outputs(outputs: _Tensors) -> tuple[torch.Tensor, ...]:
    return tuple(output.to_dense() if isinstance(output, SparseTensor) else output for output in outputs)


def _edges(inputs: _Tensors) -> tuple[torch.Tensor | GradientEdge, ...]:
    return tuple(
        get_gradient_edge(tensor) if isinstance(tensor, SparseTensor) else tensor for tensor in inputs
    )


@override(torch.autograd.grad)
def _grad(
    outputs: _Tensors,
    inputs: torch.Tensor | _Tensors,
    *args: Any,
    materialize_grads: bool = False,
    **options: Any,
) -> tuple[torch.Tensor, ...]:
    inputs = _as_tuple(inputs)
    with torch.enable_grad():
        outputs, edges = _dense_outputs(outputs), _edges(inputs)
    with with_torch_function():
        grads = torch.autograd.grad(outputs, edges, *args, **options)  # type: ignore[arg-type]
    if not materialize_grads:
        return grads
    return tuple(
        torch.zeros_like(tensor, requires_grad=bool(options.get("create_graph"))) if grad is None else grad
        for tensor, grad in zip(inputs, grads)
    )


@override(torch.autograd.backward)
def _backward(tensors: _Tensors, *, inputs: torch.Tensor | _Tensors | None = None, **options: Any) -> None:
    inputs = () if inputs is None else _as_tuple(inputs)
    with torch.enable_grad():
        tensors = _dense_outputs(tensors)
        for tensor in inputs:
            if isinstance(tensor, SparseTensor):
                tensor.retain_grad()
    with with_torch_function():
        torch.autograd.backward(tensors, inputs=_edges(inputs) or None, **options)  # type: ignore[arg-type]


@override(torch.Tensor.backward)
def _tensor_backward(tensor: torch.Tensor, gradient: torch.Tensor | None = None, **options: Any) -> None:
    with torch.enable_grad():
        dense = tensor.to_dense()
    with with_torch_function():
        dense.backward(gradient, **options)
