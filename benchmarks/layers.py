"""One linear layer's forward and backward: Singh and Bhatele's benchmark, and the fixed cost of a call."""

import contextlib
import copy
import importlib.util
import warnings
from collections.abc import Iterator
from typing import Literal

import torch
from torch import nn
from torch.autograd.function import FunctionCtx

import sparsetensor as st

from .dense_baseline import use_fastest_products
from .table import Row, Table, formatted, ratio
from .timing import DEVICE, Timed, compare

SIZES = (128, 256, 512, 1024, 2048, 4096)
Route = Literal["sparse", "dense"]
# The first is the one that the layer table's speed-up is for.
ROUTES: tuple[Route, ...] = ("sparse", "dense") if DEVICE.type == "cpu" else ("dense",)


def dense_and_packed(
    inputs: int, outputs: int, sparsity: float, dtype: torch.dtype = torch.float32
) -> tuple[nn.Linear, nn.Linear]:
    """Return a randomly pruned dense layer, and a packed copy of it."""
    layer = nn.Linear(inputs, outputs, device=DEVICE, dtype=dtype)
    keep = torch.rand(outputs, inputs, device=DEVICE) >= sparsity
    layer.weight.data *= keep
    return layer, st.sparsify(copy.deepcopy(layer), {"weight": keep})


def forward_and_backward(
    layer: nn.Module, like: nn.Linear, *, tokens: int, route: Route | None = None
) -> Timed:
    """Return a call that computes all three gradients of `layer`, which has the sizes and dtype of `like`."""
    x = like.bias.new_empty(tokens, like.in_features).normal_().requires_grad_()
    grad, tensors = like.bias.new_empty(tokens, like.out_features).normal_(), [x, *layer.parameters()]

    def call() -> None:
        with contextlib.nullcontext() if route is None else st.route(route):
            for tensor in tensors:
                tensor.grad = None
            layer(x).backward(grad)

    return call


class _CsrLinear(nn.Module):
    """A layer on torch's CSR kernels at their best.

    The transposed structure is made beforehand, and the values' gradient is an SDDMM.
    """

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(
            ctx: FunctionCtx, x: torch.Tensor, values: torch.Tensor, layer: "_CsrLinear"
        ) -> torch.Tensor:
            ctx.x, ctx.layer = x, layer
            return (layer.weight @ x.t()).t()

        @staticmethod
        def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
            layer = ctx.layer
            torch.index_select(layer.weight.values(), 0, layer.order, out=layer.transposed.values())
            values_grad = torch.sparse.sampled_addmm(
                layer.weight, grad.t().contiguous(), ctx.x.t().contiguous().t(), beta=0
            )
            return (layer.transposed @ grad.t()).t(), values_grad.values(), None

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self.weight, self.transposed = weight.to_sparse_csr(), weight.t().to_sparse_csr()
        self.order = self.weight.col_indices().argsort(stable=True)
        self.values, self.bias = nn.Parameter(self.weight.values()), nn.Parameter(layer.bias.detach())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.Product.apply(x, self.values, self) + self.bias


def _row(size: int) -> Row:
    dense, packed = dense_and_packed(size, size, 0.9)
    with warnings.catch_warnings(action="ignore"):
        layers: dict[str, nn.Module] = {
            "Dense": use_fastest_products(copy.deepcopy(dense)),
            "torch CSR": _CsrLinear(dense),
        }
    if DEVICE.type == "cpu" and importlib.util.find_spec("sparseprop"):
        from sparseprop.modules import SparseLinear

        layers["sparseprop"] = SparseLinear.from_dense(copy.deepcopy(dense))
    variants = {name: forward_and_backward(layer, dense, tokens=576) for name, layer in layers.items()}
    for route in ROUTES:
        variants[f"Ours, {route} route"] = forward_and_backward(packed, dense, tokens=576, route=route)
    timings = compare(variants, rounds=7 if size < 4096 else 5)
    speed_up = timings["Dense"].over(timings[f"Ours, {ROUTES[0]} route"])
    return {"Size": size, **timings, "Speed-up": ratio(speed_up)}


def _tiny_row(size: int) -> Row:
    dense, packed = dense_and_packed(size, size, 0.9)
    variants = {
        "Dense": forward_and_backward(dense, dense, tokens=8),
        "Ours": forward_and_backward(packed, dense, tokens=8),
    }
    timings = compare(variants, rounds=41)
    added = timings["Ours"].median - timings["Dense"].median
    return {"Size": size, **timings, "Added": formatted("{} µs", added * 1e6)}


def measure() -> Iterator[Table]:
    title = "Linear layer, forward and backward, 90% sparse, batch 576"
    yield Table("sizes", title, [_row(size) for size in SIZES])
    title = "Tiny linear layer, forward and backward, batch 8"
    yield Table("tiny", title, [_tiny_row(size) for size in (16, 64)])
