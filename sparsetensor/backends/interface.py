"""What a backend provides, and the descriptions of work that it is given."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Protocol

import torch

from .positions import BLOCK, Positions

# Values in one row of a bucket plan, unless it serves a block of a bitmask.
CHUNK = 1024
# How a row of a bucket plan finds its entries. Rows of indices give their width in bytes: 4 or 8.
ALL_KEPT, BITMASK = 0, 1

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """View as integers of the same width, which copy and compare -0.0 and NaN like any other value."""
    return tensor.view(_BITS[tensor.element_size()])


class Matrix(NamedTuple):
    """A row-major matrix that takes up part of a packed buffer, from entry `start` on. Zero where pruned."""

    positions: Positions
    values: torch.Tensor
    start: int
    rows: int
    columns: int


class Segment(NamedTuple):
    """One tensor of a bucket. Without positions, all of its entries are kept."""

    positions: Positions | None
    bucket_offset: int
    packed_offset: int
    kept: int


class BucketPlan:
    """Where the kept entries of a bucket's tensors lie, in the bucket and in its packed form."""

    def __init__(self, tensors: Sequence[Positions | int], device: torch.device) -> None:
        """`tensors` are in bucket order: the positions of a sparse one, or the size of a dense one."""
        self.device = device
        self.segments: list[Segment] = []
        self.bucket_size = self.packed_size = 0
        for tensor in tensors:
            positions = None if isinstance(tensor, int) else tensor
            size, kept = (tensor, tensor) if isinstance(tensor, int) else (tensor.numel, tensor.nnz)
            self.segments.append(Segment(positions, self.bucket_size, self.packed_size, kept))
            self.bucket_size += size
            self.packed_size += kept

    @cached_property
    def chunks(self) -> torch.Tensor:
        """Rows of (code address, encoding, bucket offset, packed offset, count, length).

        A row moves `count` values. One of a bitmask finds them among `length` entries of the bucket.
        Addresses spare a concatenated copy of the codes; `segments` keeps what they point to alive.
        """
        rows = [torch.empty(0, 6, dtype=torch.int64, device="cpu"), *map(_chunks_of, self.segments)]
        return torch.cat(rows).to(self.device)


def _chunks_of(segment: Segment) -> torch.Tensor:
    positions, bucket_offset, packed_offset, kept = segment
    columns: list[torch.Tensor | int]
    if positions is not None and positions.is_bitmask:
        first, starts = torch.arange(0, positions.numel, BLOCK, device="cpu"), positions.block_starts.cpu()
        columns = [positions.code.data_ptr() + first // 8, BITMASK, bucket_offset + first]
        columns += [
            packed_offset + starts[:-1].long(),
            starts.diff(),
            (positions.numel - first).clamp(max=BLOCK),
        ]
    else:
        first = torch.arange(0, kept, CHUNK, device="cpu")
        if positions is None:
            columns = [0, ALL_KEPT, bucket_offset + first]
        else:
            width = positions.code.itemsize
            columns = [positions.code.data_ptr() + first * width, width, bucket_offset]
        columns += [packed_offset + first, (kept - first).clamp(max=CHUNK), 0]
    return torch.stack([torch.zeros_like(first) + column for column in columns], 1)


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
    """Every tensor is contiguous, 1-D and on one device. `values` has nnz + 1 entries: the kept values,
    then the background, which is the value of every other position."""

    def scatter(self, values: torch.Tensor, positions: Positions, out: torch.Tensor, start: int) -> None:
        """Write entries `start` to `start + len(out)` of the dense buffer into `out`. Floating-point
        values are converted to its dtype on the way."""

    def gather(self, dense: torch.Tensor, positions: Positions, values: torch.Tensor) -> None:
        """Write the kept entries of `dense`, and a zero background, into `values`, in the dtype of that."""

    def pack(self, bucket: torch.Tensor, plan: BucketPlan, packed: torch.Tensor) -> None:
        """Copy the kept entries of every tensor in `bucket` into `packed`."""

    def unpack(self, packed: torch.Tensor, plan: BucketPlan, bucket: torch.Tensor) -> None:
        """Copy `packed` to the kept entries of `bucket`, and leave the others as they are."""

    def threshold_select(
        self, gradient: torch.Tensor, residual: torch.Tensor, factors: torch.Tensor, found: Candidates
    ) -> None:
        """One pass of top-k with error feedback. `factors` is (keep, gain, threshold), like `residual` in
        float32 or float64.

        Sets `residual` to `residual * keep + gradient * gain`, leaving out each term that would make it inf
        or NaN. Copies the nonzero results whose magnitude reaches the threshold into `found`, in any order.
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
        """The reverse, with zeros at the other entries."""


class ProductKind(Enum):
    """What is asked of a product, as far as that decides which kernels can run it."""

    # Only the result, for a row of features for each token.
    PLAIN = auto()
    # The matrix's gradient too, or features that do not come last.
    GENERAL = auto()
    # A convolution, whose dense route is the vendor's convolution.
    CONVOLUTION = auto()


class ReadyProduct(Protocol):
    """A product whose matrix, dtype and number of tokens are settled. It takes any values of that matrix."""

    def __call__(
        self, values: torch.Tensor, source: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        """As `SparseProducts.multiply` with a length of 1, for any source."""


class SparseProducts(Protocol):
    """What a backend may add: kernels that touch only a matrix's kept entries, and the choice of route.

    An operand is contiguous and laid out as `(batch, features, length)`. That is `batch * length` tokens,
    and with a length of 1 it is the usual row of features for each token. Operands and the bias share a
    dtype. The matrix's values have the same or, under autocast, another: they are read as they are stored,
    and sums are kept in float32 at least.
    """

    def sparse_pays(self, matrix: Matrix, dtype: torch.dtype, tokens: int, kind: ProductKind) -> bool:
        """Whether `multiply` beats a dense copy and the vendor's kernel."""

    def ready_product(
        self, matrix: Matrix, transposed: bool, dtype: torch.dtype, tokens: int
    ) -> ReadyProduct | None:
        """What `multiply` would run for so few tokens, to be kept and called again. None for more."""

    def dense_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which the vendor multiplies operands of this one fastest."""

    def dense_linear(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, short_lived: bool = False
    ) -> torch.Tensor:
        """`F.linear` by the vendor's fastest kernel, outside autograd.

        The caller frees a `short_lived` result at once, so its memory may be a `temporary`.
        """

    def multiply(
        self,
        matrix: Matrix,
        transposed: bool,
        length: int,
        source: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor | None,
        partner: torch.Tensor | None,
        sampled: torch.Tensor | None,
    ) -> bool:
        """With M the matrix or its transpose: write `M @ source + bias` into `out`, and the kept entries
        of `partner @ source.T`, summed over the batch, into `sampled`, which is laid out like the values.

        Returns False, with nothing written, if only a dense product can give the result: one spreads an inf
        or NaN in `source` through the pruned entries too.
        """

    def look_up(self, matrix: Matrix, ids: torch.Tensor, out: torch.Tensor) -> None:
        """Write the rows with these int64 ids, which the caller has checked. Any dtype."""

    def sum_rows(self, matrix: Matrix, ids: torch.Tensor, rows: torch.Tensor, skip: int) -> None:
        """Into a matrix of zeros, sum the kept entries of the dense rows by their ids. Omit id `skip`."""
