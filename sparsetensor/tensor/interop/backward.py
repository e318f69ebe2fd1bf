"""Backward calls that name a SparseTensor, as in `torch.autograd.grad(loss, model.parameters())`.

They reach `__torch_function__`, inside which it is off. Users' hooks need it on, and so does an activation
checkpoint, which must take the same shortcuts when it recomputes. So each is called again with stand-ins.
"""

from typing import Any

import torch

from ...compat.torch_private import with_torch_function
from ..subclass import SparseTensor
from ..tables import override


def _plain(outputs: Any) -> tuple[Any, ...]:
    return tuple(output.to_dense() if isinstance(output, SparseTensor) else output for output in outputs)


def _edges(inputs: Any) -> tuple[Any, ...]:
    edge = torch.autograd.graph.get_gradient_edge
    return tuple(edge(tensor) if isinstance(tensor, SparseTensor) else tensor for tensor in inputs)


@override(torch.autograd.grad)
def _grad(outputs: Any, inputs: Any, *args: Any, materialize_grads: bool = False, **options: Any) -> Any:
    inputs = (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs)
    with torch.enable_grad():
        stand_ins = _plain(outputs), _edges(inputs)
    with with_torch_function():
        grads = torch.autograd.grad(*stand_ins, *args, **options)
    if not materialize_grads:
        return grads
    return tuple(
        torch.zeros_like(tensor, requires_grad=bool(options.get("create_graph"))) if grad is None else grad
        for tensor, grad in zip(inputs, grads)
    )


@override(torch.autograd.backward)
def _backward(tensors: Any, *, inputs: Any = None, **options: Any) -> None:
    with torch.enable_grad():
        tensors = _plain(tensors)
        if inputs:
            inputs = (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs)
            for tensor in inputs:
                if isinstance(tensor, SparseTensor):
                    tensor.retain_grad()
    with with_torch_function():
        torch.autograd.backward(tensors, inputs=_edges(inputs) if inputs else None, **options)


@override(torch.Tensor.backward)
def _tensor_backward(tensor: torch.Tensor, gradient: Any = None, **options: Any) -> None:
    with torch.enable_grad():
        dense = tensor.to_dense()
    with with_torch_function():
        dense.backward(gradient, **options)
