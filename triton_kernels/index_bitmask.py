"""Converting a mask that is stored as indices to a bitmask, which the fused products need."""

import triton
import triton.language as tl

# Indices placed per round. A mask is stored as indices only if it keeps at most about 130 of a block's 4096
# entries on average, so one round is usually enough.
TILE = 256


@triton.jit(do_not_specialize=["first_block"])
def mark_indices(
    bitmask_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    first_block: tl.int64,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`bit p of the bitmask = (first_block * BLOCK + p) is among the indices`.

    The bitmask has BLOCK / 32 int32 words per program. Program n handles block `first_block + n`.
    """
    block = tl.program_id(0).to(tl.int64) + first_block
    words_ptr = bitmask_ptr + tl.program_id(0).to(tl.int64) * (BLOCK // 32)
    tl.store(words_ptr + tl.arange(0, BLOCK // 32), 0)
    tl.debug_barrier()

    first = tl.load(block_starts_ptr + block).to(tl.int64)
    last = tl.load(block_starts_ptr + block + 1).to(tl.int64)
    while first < last:
        slots = first + tl.arange(0, TILE)
        within = (tl.load(indices_ptr + slots, mask=slots < last, other=0) & (BLOCK - 1)).to(tl.int32)
        tl.atomic_or(
            words_ptr + (within >> 5), 1 << (within & 31), mask=slots < last, sem="relaxed", scope="cta"
        )
        first += TILE
