"""One linear layer's forward and backward: Singh and Bhatele's benchmark, and the fixed cost of a call."""

import contextlib
import copy
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import sparsetensor as st

from .dense_baseline import at_its_fastest
from .table import Table
from .timing import DEVICE, compare

SIZES = (128, 256, 512, 1024, 2048, 4096)
ROUTES = ("sparse", "dense") if DEVICE.type == "cpu" else ("dense",)


def dense_and_packed(
    inputs: int, outputs: int, sparsity: float, dtype: torch.dtype = torch.float32
) -> tuple[nn.Linear, nn.Linear]:
    layer = nn.Linear(inputs, outputs, device=DEVICE, dtype=dtype)
    keep = torch.rand(outputs, inputs, device=DEVICE) >= sparsity
    layer.weight.data *= keep
    return layer, st.sparsify(copy.deepcopy(layer), {"weight": keep})


def forward_and_backward(
    layer: nn.Module, like: nn.Linear, tokens: int, route: Any = None
) -> Callable[[], None]:
    """With gradients for the input, the weight and the bias."""
    x = like.bias.new_empty(tokens, like.in_features).normal_().requires_grad_()
    grad, tensors = like.bias.new_empty(tokens, like.out_features).normal_(), [x, *layer.parameters()]

    def call() -> None:
        with contextlib.nullcontext() if route is None else st.route(route):
            for tensor in tensors:
                tensor.grad = None
            layer(x).backward(grad)

    return call


class _CsrLinear(nn.Module):
    """torch's CSR kernels at their best: the transposed structure is ready, and the gradient is sampled."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor, values: torch.Tensor, layer: "_CsrLinear") -> torch.Tensor:
            ctx.x, ctx.layer = x, layer
            return (layer.weight @ x.t()).t()

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
            layer = ctx.layer
            torch.index_select(layer.weight.values(), 0, layer.order, out=layer.transposed.values())
            sampled = torch.sparse.sampled_addmm(
                layer.weight, grad.t().contiguous(), ctx.x.t().contiguous().t(), beta=0
            )
            return (layer.transposed @ grad.t()).t(), sampled.values(), None

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self.weight, self.transposed = weight.to_sparse_csr(), weight.t().to_sparse_csr()
        self.order = self.weight.col_indices().argsort(stable=True)
        self.values, self.bias = nn.Parameter(self.weight.values()), nn.Parameter(layer.bias.detach())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.Product.apply(x, self.values, self) + self.bias


def _row(size: int) -> dict[str, object]:
    dense, packed = dense_and_packed(size, size, 0.9)
    with warnings.catch_warnings(action="ignore"):
        layers: dict[str, nn.Module] = {
            "dense": at_its_fastest(copy.deepcopy(dense)),
            "torch CSR": _CsrLinear(dense),
        }
    if DEVICE.type == "cpu" and importlib.util.find_spec("sparseprop"):
        from sparseprop.modules import SparseLinear

        layers["sparseprop"] = SparseLinear.from_dense(copy.deepcopy(dense))
    peers = {name: forward_and_backward(layer, dense, 576) for name, layer in layers.items()}
    peers |= {f"ours, {route} route": forward_and_backward(packed, dense, 576, route) for route in ROUTES}
    timings = compare(peers, rounds=7 if size < 4096 else 5)
    return {"size": size, **timings, "speed-up": timings["dense"].over(timings[f"ours, {ROUTES[0]} route"])}


def _overhead(size: int) -> dict[str, object]:
    dense, packed = dense_and_packed(size, size, 0.9)
    peers = {"dense": forward_and_backward(dense, dense, 8), "ours": forward_and_backward(packed, dense, 8)}
    timings = compare(peers, rounds=41)
    return {"size": size, **timings, "added, µs": (timings["ours"].median - timings["dense"].median) * 1e6}


def run() -> Iterator[Table]:
    yield Table("Linear layer, forward and backward, 90% sparse, batch 576", [_row(size) for size in SIZES])
    yield Table("Tiny linear layer, forward and backward, batch 8", [_overhead(size) for size in (16, 64)])
