"""Test cases for products and embeddings, called as a model would, and compared with float64 on the CPU."""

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

# Masks of the first two sparsities are stored as bitmasks, and masks of the last as indices.
_SPARSITIES = (0.5, 0.9, 0.99)
_TOKENS = (1, 4, 40)
# The error allowed in a float32 sum, relative to the sum of its terms' magnitudes.
_FLOAT32_SUM = 2**-18
# The precision of TF32, in which a vendor may multiply float32.
_TF32 = 2**-10


class _RowAlignment(StrEnum):
    """Whether a weight's rows begin anywhere in a word of the bitmask or, as in most models, at its start."""

    RAGGED = "ragged"
    ALIGNED = "aligned"

    def shape(self, target: Target) -> tuple[int, int]:
        """Return a shape that kernels split into several tiles and parts, or a small one for the interpreter.

        The rows nearly fill their last tile. Otherwise the cost model would prefer narrower tiles, and the
        one-token kernels would go untested.
        """
        if self is _RowAlignment.RAGGED:
            return (11, 1003) if target.interpreted else (139, 2029)
        return (8, 1024) if target.interpreted else (256, 9216)


class Orientation(StrEnum):
    """The two products of tokens with a weight W."""

    LINEAR = "x @ W.T"
    MATMUL = "x @ W"

    def multiply(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.linear(x, weight) if self is Orientation.LINEAR else x @ weight

    def inputs(self, rows: int, columns: int) -> int:
        """Return the number of input features, for a weight of this shape."""
        return columns if self is Orientation.LINEAR else rows


def kernels_route(target: Target) -> AbstractContextManager[None]:
    """Force the sparse route, or the dense route on the "torch" backend, which has no sparse products."""
    return route("dense" if target.backend is BackendName.TORCH else "sparse")


def packed_weight(dense: torch.Tensor, kept: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(SparseTensor.from_dense(dense, kept))


@contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """Make `torch.empty` fill its tensors with NaN, which it does in deterministic mode."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _weights(
    shape: tuple[int, int], sparsity: float, dtype: torch.dtype, device: torch.device
) -> tuple[nn.Parameter, torch.Tensor]:
    """Return a packed weight with an empty row and a full word, and its dense float64 copy on the CPU."""
    dense = torch.randn(shape).to(dtype)
    kept = torch.rand(shape) >= sparsity
    kept[3], kept[-1, -32:] = False, True
    kept &= dense != 0
    return packed_weight(dense.to(device), kept.to(device)), dense.double() * kept


def _expect_loosely(what: str, actual: torch.Tensor, exact: torch.Tensor) -> None:
    """Compare with a loose tolerance, since the vendor's kernel may round its partial sums."""
    expect(what, actual, exact, 2 * max(torch.finfo(actual.dtype).eps, _TF32) * exact.abs().max())


def _product(
    target: Target,
    dtype: torch.dtype,
    *,
    orientation: Orientation,
    layout: _RowAlignment,
    sparsity: float,
    tokens: int,
) -> None:
    """Multiply without gradients. The sparse kernels must accumulate in float32, and round only once."""
    weight, dense = _weights(layout.shape(target), sparsity, dtype, target.device)
    calls = 1 if target.interpreted else CALLS
    for x in torch.randn(calls, tokens, orientation.inputs(*dense.shape)).to(dtype):
        with kernels_route(target), torch.no_grad(), _poisoned_allocations():
            out = orientation.multiply(x.to(target.device, copy=True), weight)
        exact, info = orientation.multiply(x.double(), dense), torch.finfo(dtype)
        if target.backend is BackendName.TORCH:
            _expect_loosely("the product", out, exact)
        else:
            magnitudes = orientation.multiply(x.double().abs(), dense.abs())
            expect(
                "the product", out, exact, info.eps * (exact.abs() + info.tiny) + _FLOAT32_SUM * magnitudes
            )


def _gradients(target: Target, dtype: torch.dtype, *, sparsity: float) -> None:
    """Run a layer with a bias forward and backward."""
    device, (rows, columns), tokens = target.device, _RowAlignment.RAGGED.shape(target), max(_TOKENS)
    weight, dense = _weights((rows, columns), sparsity, dtype, device)
    given = [torch.randn(shape).to(device, dtype) for shape in ((tokens, columns), (rows,), (tokens, rows))]
    x, bias, grad = given
    with kernels_route(target), _poisoned_allocations():
        out = F.linear(x.requires_grad_(), weight, bias)
        x_grad, weight_grad = torch.autograd.grad(out, (x, weight), grad)
    x, bias, grad = (tensor.detach().cpu().double() for tensor in given)
    _expect_loosely("the output", out, F.linear(x, dense, bias))
    _expect_loosely("the input's gradient", x_grad, grad @ dense)
    _expect_loosely("the weight's gradient", weight_grad.to_dense(), grad.T @ x * (dense != 0))


def _embedding(target: Target, dtype: torch.dtype, *, sparsity: float) -> None:
    """Look up some rows, a few of them twice. The gradients are small integers, so their sums are exact."""
    device, (rows, columns) = target.device, _RowAlignment.RAGGED.shape(target)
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
    # Aligned rows are compiled to different code. They are tested in only one dtype, to save compile time.
    dtypes = {_RowAlignment.RAGGED: PRODUCT_DTYPES, _RowAlignment.ALIGNED: (torch.bfloat16,)}
    for orientation, layout, sparsity, tokens in product(Orientation, _RowAlignment, _SPARSITIES, _TOKENS):
        variant = f"{orientation}, {layout}, at {sparsity:.0%}, {tokens} token{'s' * (tokens > 1)}"
        run = partial(_product, orientation=orientation, layout=layout, sparsity=sparsity, tokens=tokens)
        yield Case("product", variant, dtypes[layout], run)
    for name, run_both_ways in (("gradients", _gradients), ("embedding", _embedding)):
        for sparsity in (min(_SPARSITIES), max(_SPARSITIES)):
            yield Case(name, f"at {sparsity:.0%}", PRODUCT_DTYPES, partial(run_both_ways, sparsity=sparsity))
