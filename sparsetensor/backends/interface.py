"""What a backend provides, and the descriptions of work that it is given."""

from enum import Enum, auto
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from .positions import Positions

# The most tokens for which a product is worth preparing. More come in ever new shapes, and take long enough.
MOST_FEW_TOKENS = 16

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers of the same width, which copy and compare -0.0 and NaN like any value."""
    return tensor.view(_BITS[tensor.element_size()])


class Matrix(NamedTuple):
    """A row-major matrix that takes up part of a packed buffer, from entry `start` on.

    Its pruned entries are zero. `positions` and `values` are those of the whole buffer.
    """

    positions: Positions
    values: torch.Tensor
    start: int
    rows: int
    columns: int


class Candidates(NamedTuple):
    """Zeroed slots for `threshold_select`. The last `tie_slots` are for entries equal to the threshold.

    `counts` is three int64: the entries above the threshold, whether or not they found a slot; those equal
    to it, counted at least until their slots are full; and those that were not finite.
    """

    values: torch.Tensor
    indices: torch.Tensor
    counts: torch.Tensor
    tie_slots: int


class Backend(Protocol):
    """The kernels that every backend has. `cpu`, `triton_backend` and `torch_backend` implement them.

    Every tensor is contiguous, 1-D and on one device. `values` has nnz + 1 entries: the kept values, then the
    background, which is the value of every other position.
    """

    def scatter(self, values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
        """Fill the memory of `out` with the dense buffer's entries from `start` on.

        `out` may have any shape that leaves no gaps. Floating-point values are converted to its dtype.
        """

    def gather(self, dense: torch.Tensor, positions: Positions, values: torch.Tensor) -> None:
        """Write the kept entries of `dense`, and a zero background, into `values`, converted to its dtype."""

    def threshold_select(
        self, gradient: torch.Tensor, residual: torch.Tensor, factors: torch.Tensor, found: Candidates
    ) -> None:
        """Make one pass of top-k with error feedback.

        It sets `residual` to `residual * keep + gradient * gain`, leaving out each term that would make it
        inf or NaN. It copies the nonzero results whose magnitude reaches the threshold into `found`, in the
        order of their indices, until the slots are full.
        `factors` is (keep, gain, threshold), in the residual's dtype: float32 or float64.
        """

    def mark(self, dense: torch.Tensor, bitmask: torch.Tensor) -> None:
        """Set a bit for each nonzero integer, lowest bit first. `bitmask` is bytes, padded with zeros to a
        multiple of eight."""

    def count(self, bitmask: torch.Tensor, counts: torch.Tensor) -> None:
        """Write how many of each BLOCK bits are set, as int64."""

    def compress(
        self, dense: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor
    ) -> None:
        """Copy the marked entries into `values`. `starts` is the number of them before each BLOCK."""

    def expand(
        self, values: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, dense: torch.Tensor
    ) -> None:
        """Undo `compress`: write `values` to the marked entries of `dense`, and zeros to the others."""


class ProductKind(Enum):
    """What is asked of a product, as far as that decides which kernels can run it."""

    # Only the result, for a row of features for each token.
    PLAIN = auto()
    # The matrix's gradient too, or features that do not come last.
    GENERAL = auto()
    # A convolution, whose dense route is the vendor's convolution.
    CONVOLUTION = auto()


class PreparedProduct(Protocol):
    """A product whose matrix, dtype and number of tokens are settled. It takes any values of that matrix."""

    def __call__(
        self, values: torch.Tensor, source: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """Do as `SparseProducts.multiply` does with a length of 1. The source may hold inf and NaN."""


@runtime_checkable
class SparseProducts(Protocol):
    """What a backend may add: kernels that touch only a matrix's kept entries, and the choice of route.

    See `cpu/products.py` and `cpu/vendor.py`, and `triton_products.py`. The "torch" backend has none.

    An operand is contiguous and laid out as `(batch, features, length)`. That is `batch * length` tokens, and
    with a length of 1 it is the usual row of features for each token. Operands and the bias share a dtype.
    The matrix's values have the same or, under autocast, another: they are read as they are stored, and sums
    are kept in float32 at least.
    """

    def sparse_pays(
        self, matrix: Matrix, dtype: torch.dtype, tokens: int, kind: ProductKind, *, transposed: bool
    ) -> bool:
        """Return whether these kernels are faster than a dense copy and the vendor's kernel."""

    def prepare_product(
        self, matrix: Matrix, dtype: torch.dtype, tokens: int, *, transposed: bool
    ) -> PreparedProduct | None:
        """Return the kernel for a few tokens, which the caller keeps and calls again.

        It returns None if `multiply` should take these tokens instead.
        """

    def dense_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which the vendor multiplies operands of this one fastest."""

    def dense_linear(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, short_lived: bool = False
    ) -> torch.Tensor:
        """Compute `F.linear` by the vendor's fastest kernel, outside autograd.

        The caller frees a `short_lived` result at once, so its memory may be a `temporary`.
        """

    def multiply(
        self,
        matrix: Matrix,
        source: torch.Tensor,
        *,
        transposed: bool,
        length: int,
        bias: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        other_operand: torch.Tensor | None = None,
        values_grad: torch.Tensor | None = None,
    ) -> bool:
        """Compute either or both of these, with M the matrix or, if `transposed`, its transpose:

            out = M @ source + bias                                     (SpMM)
            values_grad = other_operand @ source.T, at M's kept entries (SDDMM)

        M has the shape (outputs, inputs), `source` (batch, inputs, length), and `out` and `other_operand`
        (batch, outputs, length). `values_grad` is summed over the batch, and laid out like the values.
        `length` is 1 when features come last, and otherwise the tokens in each item of the batch.

        Returns False, with nothing written, if only a dense product can give the result. The backend may
        lack a kernel for the call, or one that spreads an inf or NaN in `source` through pruned entries.
        """


@runtime_checkable
class SparseLookups(Protocol):
    """What a backend may add for embeddings. Only the CPU backend has them, in `cpu/rows.py`."""

    def look_up(self, matrix: Matrix, ids: torch.Tensor, out: torch.Tensor) -> None:
        """Do `out[t] = matrix[ids[t]]`, in any dtype. The ids are int64, and the caller has checked them."""

    def sum_rows(self, matrix: Matrix, ids: torch.Tensor, rows: torch.Tensor, padding_id: int) -> None:
        """Do `matrix[ids[t]] += rows[t]` at the kept entries of a matrix of zeros.

        The row `padding_id` is left out.
        """
