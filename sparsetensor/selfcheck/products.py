"""Cases for products and embeddings, called as a model calls them, against float64 on the CPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import StrEnum
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import nn

from ..backends import route
from ..backends.selection import BackendName
from ..tensor import SparseTensor
from .cases import CALLS, PRODUCT_DTYPES, Case, expect
from .target import Target

# The first two take a bitmask, and the last indices.
_SPARSITIES = (0.5, 0.9, 0.99)
_TOKENS = (1, 4, 40)
# How far a float32 sum may be off, as a share of its terms' magnitudes.
_FLOAT32_SUM = 2**-18
# The precision of TF32, in which a vendor may multiply float32.
_TF32 = 2**-10


class _Layout(StrEnum):
    """Where a weight's rows begin: anywhere in a word of the mask or, as in most models, at its start."""

    RAGGED = "ragged"
    ALIGNED = "aligned"

    def shape(self, target: Target) -> tuple[int, int]:
        """Return a shape that kernels cut into several tiles and parts. The interpreter gets a small one.

        Rows nearly fill their last tile, or one token's kernels would lose to those with narrower tiles.
        """
        if self is _Layout.RAGGED:
            return (11, 1003) if target.interpreted else (139, 2029)
        return (8, 1024) if target.interpreted else (256, 9216)


class Orientation(StrEnum):
    """The two products of tokens with a weight W."""

    LINEAR = "x @ W.T"
    MATMUL = "x @ W"

    def multiply(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.linear(x, weight) if self is Orientation.LINEAR else x @ weight

    def inputs(self, rows: int, columns: int) -> int:
        """Return the features of a token, for a weight of this shape."""
        return columns if self is Orientation.LINEAR else rows


def kernels_route(target: Target) -> AbstractContextManager[None]:
    """Force the sparse route or, on the backend that has no kernels for it, the dense one."""
    return route("dense" if target.backend is BackendName.TORCH else "sparse")


def packed_weight(dense: torch.Tensor, kept: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(SparseTensor.from_dense(dense, kept))


@contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """Have `torch.empty` fill its tensors with NaN, which it does while algorithms must be deterministic."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _weights(
    shape: tuple[int, int], sparsity: float, dtype: torch.dtype, device: torch.device
) -> tuple[nn.Parameter, torch.Tensor]:
    """Return a packed weight with an empty row and a full word, and the same in float64 on the CPU."""
    dense = torch.randn(shape).to(dtype)
    kept = torch.rand(shape) >= sparsity
    kept[3], kept[-1, -32:] = False, True
    kept &= dense != 0
    return packed_weight(dense.to(device), kept.to(device)), dense.double() * kept


def _expect_vendors(what: str, actual: torch.Tensor, exact: torch.Tensor) -> None:
    """Compare what may be a vendor's product, which is free to round its partial sums."""
    expect(what, actual, exact, 2 * max(torch.finfo(actual.dtype).eps, _TF32) * exact.abs().max())


def _product(
    target: Target,
    dtype: torch.dtype,
    *,
    orientation: Orientation,
    layout: _Layout,
    sparsity: float,
    tokens: int,
) -> None:
    """Multiply without gradients. Our kernels must add up in float32, and round once."""
    weight, dense = _weights(layout.shape(target), sparsity, dtype, target.device)
    calls = 1 if target.interpreted else CALLS
    for x in torch.randn(calls, tokens, orientation.inputs(*dense.shape)).to(dtype):
        with kernels_route(target), torch.no_grad(), _poisoned_allocations():
            out = orientation.multiply(x.to(target.device, copy=True), weight)
        exact, info = orientation.multiply(x.double(), dense), torch.finfo(dtype)
        if target.backend is BackendName.TORCH:
            _expect_vendors("the product", out, exact)
        else:
            magnitudes = orientation.multiply(x.double().abs(), dense.abs())
            expect(
                "the product", out, exact, info.eps * (exact.abs() + info.tiny) + _FLOAT32_SUM * magnitudes
            )


def _gradients(target: Target, dtype: torch.dtype, *, sparsity: float) -> None:
    """Run a layer with a bias forward and backward."""
    device, (rows, columns), tokens = target.device, _Layout.RAGGED.shape(target), max(_TOKENS)
    weight, dense = _weights((rows, columns), sparsity, dtype, device)
    given = [torch.randn(shape).to(device, dtype) for shape in ((tokens, columns), (rows,), (tokens, rows))]
    x, bias, grad = given
    with kernels_route(target), _poisoned_allocations():
        out = F.linear(x.requires_grad_(), weight, bias)
        x_grad, weight_grad = torch.autograd.grad(out, (x, weight), grad)
    x, bias, grad = (tensor.detach().cpu().double() for tensor in given)
    _expect_vendors("the output", out, F.linear(x, dense, bias))
    _expect_vendors("the input's gradient", x_grad, grad @ dense)
    _expect_vendors("the weight's gradient", weight_grad.to_dense(), grad.T @ x * (dense != 0))


def _embedding(target: Target, dtype: torch.dtype, *, sparsity: float) -> None:
    """Look up some rows, a few of them twice, and send back small integers, whose sums are exact."""
    device, (rows, columns) = target.device, _Layout.RAGGED.shape(target)
    weight, dense = _weights((rows, columns), sparsity, dtype, device)
    ids = torch.cat([torch.randint(rows, (50,)), torch.tensor([0, 3, rows - 1, rows - 1])])
    grad = torch.randint(-4, 5, (len(ids), columns)).double()
    with _poisoned_allocations():
        out = F.embedding(ids.to(device), weight)
        (weight_grad,) = torch.autograd.grad(out, weight, grad.to(dtype).to(device))
    expect("the rows", out, dense[ids])
    sums = torch.zeros_like(dense).index_add(0, ids, grad) * (dense != 0)
    expect("the weight's gradient", weight_grad.to_dense(), sums)


def cases() -> Iterator[Case]:
    # A compiler makes other code for aligned rows. That costs compilations, so they get only one dtype.
    dtypes = {_Layout.RAGGED: PRODUCT_DTYPES, _Layout.ALIGNED: (torch.bfloat16,)}
    for orientation, layout, sparsity, tokens in product(Orientation, _Layout, _SPARSITIES, _TOKENS):
        variant = f"{orientation}, {layout}, at {sparsity:.0%}, {tokens} token{'s' * (tokens > 1)}"
        run = partial(_product, orientation=orientation, layout=layout, sparsity=sparsity, tokens=tokens)
        yield Case("product", variant, dtypes[layout], run)
    for name, run_both_ways in (("gradients", _gradients), ("embedding", _embedding)):
        for sparsity in (min(_SPARSITIES), max(_SPARSITIES)):
            yield Case(name, f"at {sparsity:.0%}", PRODUCT_DTYPES, partial(run_both_ways, sparsity=sparsity))
