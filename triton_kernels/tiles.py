"""Reading a tile of a packed matrix through its bitmask, for the fused products and the scatter.

The matrix is row-major, and may start at any entry of its buffer. A tile has ROWS rows, and WORDS words of 32
columns. One thread handles a whole word. `bitmask.py` describes the bitmask and its `block_starts`.
"""

import triton
import triton.language as tl

from .instructions import count_bits, has_bits


@triton.jit
def _lowest_bits(count: tl.tensor) -> tl.tensor:
    """Return words whose lowest `count` bits are set, for counts below 32."""
    return (tl.full((), 1, tl.uint32) << count.to(tl.uint32)) - 1


@triton.jit
def load_each(element_ptr: tl.tensor, live: tl.tensor, other: tl.tensor = 0) -> tl.tensor:
    """Load the elements where `live` is true, and `other` elsewhere.

    The addresses are flattened first, so that their last dimension is the one spread over the threads. For
    scattered addresses, each version of Triton would otherwise choose a different dimension.
    """
    element_ptr, live = tl.broadcast(element_ptr, live)
    addresses = element_ptr.to(tl.int64).reshape(live.numel)  # AMD's backend cannot reshape pointers.
    elements = tl.load(addresses.to(element_ptr.dtype), mask=live.reshape(live.numel), other=other)
    return elements.reshape(live.shape)


@triton.jit
def slots_at(
    words_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    positions: tl.tensor,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return how many bits are set before each of `positions`, which must be within the buffer.

    The WORDS threads of a row share the work of counting the bits in that row's block.
    """
    block, within = positions.to(tl.uint64) // BLOCK, (positions & (BLOCK - 1)).to(tl.int32)
    first_ptr = words_ptr + block * (BLOCK // 32)
    numbers = tl.arange(0, BLOCK // 32 // WORDS)[:, None, None] * WORDS + tl.arange(0, WORDS)[None, None, :]
    whole = load_each(first_ptr[None, :, None] + numbers, numbers < (within >> 5)[None, :, None])
    last = tl.load(first_ptr + (within >> 5)) & _lowest_bits(within & 31)
    return tl.load(block_starts_ptr + block) + (tl.sum(tl.sum(count_bits(whole), 0), 1) + count_bits(last))


@triton.jit
def load_words(
    words_ptr: tl.tensor, positions: tl.tensor, length: tl.tensor, WORDS: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Return `length` bits from each of `positions` on, and zeros after them, as (ROWS, WORDS).

    With ALIGNED, the positions and the length are multiples of 32.
    """
    numbers = tl.arange(0, WORDS)[None, :]
    left = length - numbers * 32
    word_ptr = (words_ptr + (positions >> 5))[:, None] + numbers
    words = tl.load(word_ptr, mask=left > 0, other=0)
    if not ALIGNED:
        shift = (positions & 31).to(tl.int32)[:, None]
        after = tl.load(word_ptr + 1, mask=(left > 0) & (left + shift > 32), other=0)
        words = ((after.to(tl.uint64) << 32 | words.to(tl.uint64)) >> shift.to(tl.uint64)).to(tl.uint32)
        words = tl.where(left < 32, words & _lowest_bits(left & 31), words)
    return words


@triton.jit
def expand_pairs(
    first_ptr: tl.tensor, words: tl.tensor, pruned: tl.tensor = 0
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's even and odd columns, each as (16, ROWS, WORDS), with `pruned` at pruned entries.

    `first_ptr` points to the first value of each word. A pair of columns needs only one popcount and one
    address: the odd column's value is at that address, and the even column's value is right before it.
    """
    even_bit = tl.full((), 1, tl.uint32) << (2 * tl.arange(0, 16)).to(tl.uint32)[:, None, None]
    odd_bit, words = even_bit << 1, words[None]
    odd_ptr = first_ptr[None] + count_bits(words & (odd_bit - 1)).to(tl.uint32)
    even = load_each(odd_ptr - 1, has_bits(words, even_bit), pruned)
    return even, load_each(odd_ptr, has_bits(words, odd_bit), pruned)


@triton.jit
def as_matrix(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Put the two results of `expand_pairs` together, as (ROWS, 32 * WORDS)."""
    return tl.join(even, odd).permute(1, 2, 0, 3).reshape(even.shape[1], 32 * even.shape[2])


@triton.jit
def load_pairs(x_ptr: tl.tensor, length: tl.tensor, WORDS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the even and the odd entries of a vector of this length, in the layout of `expand_pairs`.

    Each thread loads its own 32 entries, 16 bytes at a time, so that they need not move between threads.
    """
    RUN: tl.constexpr = 128 // x_ptr.dtype.element_ty.primitive_bitwidth
    run = tl.arange(0, 32 // RUN * WORDS)[:, None]
    where = run % WORDS * 32 + run // WORDS * RUN + tl.arange(0, RUN)[None, :]
    x = tl.load(x_ptr + where, mask=where < length, other=0)
    return x.reshape(32 // RUN, WORDS, RUN // 2, 2).permute(0, 2, 1, 3).reshape(16, 1, WORDS, 2).split()
