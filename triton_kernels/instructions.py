"""Bit operations that a GPU does in one instruction, which the compiler would not always choose.

Each function also has a version in plain Triton, for the interpreter.
"""

import triton
import triton.language as tl
from triton.language import target_info

# Triton chooses between compiling and interpreting when a kernel is defined.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    """Count the set bits of each uint32."""
    if INTERPRETED:
        words = words - ((words >> 1) & 0x55555555)
        words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
        counts = ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)
    elif target_info.is_hip():
        counts = tl.inline_asm_elementwise(
            "v_bcnt_u32_b32 $0, $1, 0", "=v,v", [words], tl.int32, is_pure=True, pack=1
        )
    else:
        counts = tl.inline_asm_elementwise(
            "popc.b32 $0, $1;", "=r,r", [words], tl.int32, is_pure=True, pack=1
        )
    return counts


@triton.jit
def has_bits(words: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Return `words & bits != 0`, for uint32.

    Inline assembly hides the `and` from LLVM, which would vectorise many such tests at a cost of four
    instructions each.
    """
    if not INTERPRETED and target_info.is_cuda():
        shared = tl.inline_asm_elementwise(
            "and.b32 $0, $1, $2;", "=r,r,r", [words, bits], tl.uint32, is_pure=True, pack=1
        )
    else:
        shared = words & bits
    return shared != 0
