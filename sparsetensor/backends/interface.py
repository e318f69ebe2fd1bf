"""The protocols that a backend implements, and the types of their arguments."""

from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch

from .positions import Positions

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as integers of the same width, so that -0.0 and NaN are copied and compared by bits."""
    return tensor.view(_BITS[tensor.element_size()])


class Matrix(NamedTuple):
    """A row-major matrix that occupies part of a packed buffer, beginning at entry `start`.

    The matrix's pruned entries are zero. `positions` and `values` describe the whole buffer.
    """

    positions: Positions
    values: torch.Tensor
    start: int
    rows: int
    columns: int


class Candidates(NamedTuple):
    """The zero-filled outputs of `threshold_select`.

    Attributes:
        values, indices: one slot for each selected entry.
        counts: three int64 counts. The first counts the entries above the threshold, including any that found
            no slot. The second counts the entries equal to the threshold, at least until their slots are
            full. The third counts the entries that were not finite.
        tie_slots: how many of the last slots are reserved for entries equal to the threshold.
    """

    values: torch.Tensor
    indices: torch.Tensor
    counts: torch.Tensor
    tie_slots: int


class Backend(Protocol):
    """The kernels that every backend has. `cpu`, `triton_backend` and `torch_backend` implement them.

    All tensors are on one device and, except `scatter`'s `out`, contiguous and 1-D. In `scatter` and
    `gather`, `values` has nnz + 1 entries: the kept values, then the background, which is the value of every
    other position.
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

        Sets `residual` to `residual * keep + gradient * gain`, leaving out any gradient term that would make
        an entry inf or NaN. Then copies the nonzero entries whose magnitude reaches the threshold into
        `found`, in the order of their indices, until the slots are full.

        `factors` is (keep, gain, threshold), in the residual's dtype: float32 or float64.
        """

    def mark(self, dense: torch.Tensor, bitmask: torch.Tensor) -> None:
        """Set a bit of `bitmask` for each nonzero integer of `dense`, lowest bit first.

        `bitmask` is uint8, and is padded with zeros to a multiple of eight bytes.
        """

    def count(self, bitmask: torch.Tensor, counts: torch.Tensor) -> None:
        """Write the number of set bits in each block of BLOCK bits into `counts`, as int64."""

    def compress(
        self, dense: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, values: torch.Tensor
    ) -> None:
        """Copy the marked entries into `values`. `starts[b]` is the number of marks before block b."""

    def expand(
        self, values: torch.Tensor, bitmask: torch.Tensor, starts: torch.Tensor, dense: torch.Tensor
    ) -> None:
        """Undo `compress`: write `values` to the marked entries of `dense`, and zeros to the others."""


class ProductKind(Enum):
    """The kind of product that a caller needs, which decides the kernels that can compute it."""

    # The product without the matrix's gradient, for an input whose features are its last dimension.
    PLAIN = auto()
    # The matrix's gradient as well, or an input whose features are not its last dimension.
    GENERAL = auto()
    # A convolution, whose dense route is the vendor's convolution.
    CONVOLUTION = auto()


class PreparedProduct(Protocol):
    """A product prepared for one mask, dtype and number of tokens. The values may change between calls."""

    def __call__(
        self, values: torch.Tensor, source: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """Compute `out` as `SparseProducts.multiply` does for `length=1`. `source` may hold inf and NaN."""


class SparseProducts(Protocol):
    """A backend's optional matrix products: kernels for the sparse route, and helpers for the dense route.

    `cpu/products.py` with `cpu/vendor.py`, and `triton_products.py`, implement this protocol. The "torch"
    backend does not.

    An operand is contiguous, has the layout `(batch, features, length)`, and holds `batch * length` tokens. A
    length of 1 gives the usual layout, with one row of features per token. The operands and the bias share a
    dtype. Under autocast the matrix's values may have a different dtype. Kernels read the values as they are
    stored, and accumulate in at least float32.
    """

    def sparse_pays(
        self, matrix: Matrix, dtype: torch.dtype, tokens: int, kind: ProductKind, *, transposed: bool
    ) -> bool:
        """Return whether the sparse route is estimated to be faster than the dense route."""

    def prepare_product(
        self, matrix: Matrix, dtype: torch.dtype, tokens: int, *, transposed: bool
    ) -> PreparedProduct | None:
        """Return a kernel for a few tokens, or None if `multiply` should compute this product.

        The backend does not cache the result. The caller keeps it, and calls it for each product.
        """

    def dense_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which the vendor's kernel multiplies operands of `dtype` fastest."""

    def dense_linear(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, short_lived: bool = False
    ) -> torch.Tensor:
        """Compute `F.linear` with the vendor's fastest kernel, outside autograd.

        With `short_lived`, the caller promises to free the result soon, so its memory may come from
        `allocation.temporary`.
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
        """Compute either or both of these, where M is the matrix or, if `transposed`, its transpose:

            out = M @ source + bias                                     (SpMM)
            values_grad = other_operand @ source.T, at M's kept entries (SDDMM)

        M has the shape (outputs, inputs), `source` (batch, inputs, length), and `out` and `other_operand`
        (batch, outputs, length). `values_grad` is summed over the batch, and laid out like the values.
        `length` is 1 when features come last, and otherwise the number of tokens in each item of the batch.

        Returns False, with `out` unwritten, if the caller must take the dense route. Either the backend has
        no kernel for the call, or `source` holds an inf or NaN, which a dense product would also spread
        through the pruned entries.
        """


class SparseLookups(Protocol):
    """A backend's optional kernels for embeddings. Only the CPU backend has them, in `cpu/rows.py`."""

    def look_up(self, matrix: Matrix, ids: torch.Tensor, out: torch.Tensor) -> None:
        """Do `out[t] = matrix[ids[t]]`, in any dtype. The ids are int64, and the caller has checked them."""

    def sum_rows(self, matrix: Matrix, ids: torch.Tensor, rows: torch.Tensor, padding_id: int) -> None:
        """Do `matrix[ids[t]] += rows[t]` at the kept entries, skipping the row `padding_id`.

        The matrix's values must be zero before the call.
        """
