"""Fused products: a few tokens times a packed matrix, straight from its values and bitmask.

    along_rows          x @ W.T   expands each word of the bitmask, with zeros where pruned
    along_kept_values   x @ W.T   visits only the kept values, which is cheaper from about 80% sparsity
    across_rows         x @ W     expands like `along_rows`, but walks down a strip of columns

In all kernels, W is the row-major matrix of the shape (rows, columns) that begins at entry `start` of its
buffer. `x` has the shape (tokens, inputs) and `out` (parts, tokens, outputs). A weight is rounded to x's
dtype, as autocast would round it, and sums are float32. An inf or NaN in x spreads as in a dense product.

Each thread handles one 32-bit word of the bitmask. The word's first slot is its block's start plus a prefix
sum of the popcounts of the words before it, so no table of row offsets is needed.

Program (n, part) computes one tile of outputs for one group of TOKENS tokens, and sums over `part_length`
inputs. The inputs are split into several parts when there would otherwise be too few programs, and
`add_parts` then adds the parts in a fixed order. Nothing is atomic, so results are deterministic. One token
is multiplied in registers, and a group of 16 by `tl.dot`.

Loops are `while` loops, since Triton 3.6's interpreter cannot run a `range` of tensors with NumPy 2.4.
"""

import triton
import triton.language as tl

from .floats import converted
from .instructions import INTERPRETED, count_bits
from .tiles import as_matrix, expand_pairs, load_each, load_pairs, load_words, slots_at

# Do not specialise on alignment. The values may start at any offset of FSDP's buffer, and vectorised loads of
# the bitmask would give a thread different words from the ones that it expands.
_product_kernel = triton.jit(
    do_not_specialize=["start", "tokens"],
    do_not_specialize_on_alignment=["values_ptr", "bias_ptr", "bitmask_ptr", "block_starts_ptr"],
)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Return `sums + left @ right`. Float32 operands keep their full precision, without TF32."""
    if INTERPRETED:  # The interpreter would multiply bfloat16 as if it were integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, sums, input_precision="ieee")


@triton.jit
def _tile_and_tokens(
    outputs: tl.tensor, TILE: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's first output and its first token."""
    tiles = tl.cdiv(outputs, TILE)
    return tl.program_id(0) % tiles * TILE, (tl.program_id(0) // tiles).to(tl.int64) * TOKENS


@triton.jit
def _store(
    sums: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_output: tl.tensor,
    outputs: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    HAS_BIAS: tl.constexpr,
) -> None:
    """Write sums of the shape (a tile of outputs, a group of tokens) into this program's part of `out`."""
    output = first_output + tl.arange(0, sums.shape[0])[:, None]
    token = first_token + tl.arange(0, sums.shape[1])[None, :]
    if HAS_BIAS:
        sums += tl.load(bias_ptr + output, mask=output < outputs, other=0).to(tl.float32)
    where = (tl.program_id(1).to(tl.int64) * tokens + token) * outputs + output
    tl.store(out_ptr + where, converted(sums, out_ptr), mask=(output < outputs) & (token < tokens))


@triton.jit
def _load_tokens(
    x_ptr: tl.tensor,
    first_input: tl.tensor,
    inputs: tl.tensor,
    tokens: tl.tensor,
    TILE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tensor:
    """Return a tile of inputs for the first TOKENS tokens, as (TILE, TOKENS), with zeros outside x."""
    feature, token = first_input + tl.arange(0, TILE)[:, None], tl.arange(0, TOKENS)[None, :]
    return tl.load(x_ptr + token * inputs + feature, mask=(feature < inputs) & (token < tokens), other=0)


@_product_kernel
def along_rows(
    values_ptr: tl.tensor,
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bitmask_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    start: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    tokens: tl.int32,
    part_length: tl.int32,
    HAS_BIAS: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`out = x @ W.T + bias`, with work for every position. A program walks along ROWS rows."""
    first_row, first_token = _tile_and_tokens(rows, ROWS, TOKENS)
    words_ptr, x_ptr = bitmask_ptr.to(tl.pointer_type(tl.uint32)), x_ptr + first_token * columns
    begin = tl.program_id(1) * part_length
    end = tl.minimum(begin + part_length, columns)
    row_starts = start + tl.minimum(first_row + tl.arange(0, ROWS), rows - 1).to(tl.int64) * columns
    next_ptr = values_ptr + slots_at(words_ptr, block_starts_ptr, row_starts + begin, WORDS, BLOCK)
    sums = tl.zeros((16, ROWS, WORDS) if TOKENS == 1 else (ROWS, TOKENS), tl.float32)

    next_words = load_words(words_ptr, row_starts + begin, end - begin, WORDS, ALIGNED)
    after = begin
    while after < end:
        # Start loading the next words now, so that the load overlaps with the loads of the values.
        words, first, after = next_words, after, after + 32 * WORDS
        next_words = load_words(words_ptr, row_starts + after, end - after, WORDS, ALIGNED)
        counts = count_bits(words)
        even, odd = expand_pairs(next_ptr[:, None] + (tl.cumsum(counts, 1) - counts), words)
        even, odd = converted(even, x_ptr), converted(odd, x_ptr)
        next_ptr += tl.sum(counts, 1)
        if TOKENS == 1:
            even_x, odd_x = load_pairs(x_ptr + first, columns - first, WORDS)
            sums += even.to(tl.float32) * even_x.to(tl.float32)
            sums += odd.to(tl.float32) * odd_x.to(tl.float32)
        else:
            x = _load_tokens(x_ptr, first, columns, tokens - first_token, 32 * WORDS, TOKENS)
            sums = _dot(as_matrix(even, odd), x, sums)

    if TOKENS == 1:
        sums = tl.sum(tl.sum(sums, 0), 1)[:, None]
    _store(sums, bias_ptr, out_ptr, first_row, rows, first_token, tokens, HAS_BIAS)


@_product_kernel
def across_rows(
    values_ptr: tl.tensor,
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bitmask_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    start: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    tokens: tl.int32,
    part_length: tl.int32,
    HAS_BIAS: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`out = x @ W + bias`, with work for every position. A program walks down WORDS words of columns."""
    first_column, first_token = _tile_and_tokens(columns, 32 * WORDS, TOKENS)
    words_ptr, x_ptr = bitmask_ptr.to(tl.pointer_type(tl.uint32)), x_ptr + first_token * rows
    begin = tl.program_id(1) * part_length
    sums = tl.zeros((16, ROWS, WORDS) if TOKENS == 1 else (TOKENS, 32 * WORDS), tl.float32)
    odd_sums = sums

    first = begin
    while first < tl.minimum(begin + part_length, rows):
        row = first + tl.arange(0, ROWS)
        positions = start + first_column + tl.minimum(row, rows - 1).to(tl.int64) * columns
        words = load_words(words_ptr, positions, columns - first_column, WORDS, ALIGNED)
        words = tl.where(row[:, None] < rows, words, 0)
        row_ptr = values_ptr + slots_at(words_ptr, block_starts_ptr, positions, WORDS, BLOCK)
        counts = count_bits(words)
        even, odd = expand_pairs(row_ptr[:, None] + (tl.cumsum(counts, 1) - counts), words)
        even, odd = converted(even, x_ptr), converted(odd, x_ptr)
        if TOKENS == 1:
            x = tl.load(x_ptr + row, mask=row < rows, other=0).to(tl.float32)[None, :, None]
            sums += even.to(tl.float32) * x
            odd_sums += odd.to(tl.float32) * x
        else:
            x = _load_tokens(x_ptr, first, rows, tokens - first_token, ROWS, TOKENS)
            sums = _dot(x.T, as_matrix(even, odd), sums)
        first += ROWS

    if TOKENS == 1:
        sums = as_matrix(tl.sum(sums, 1, keep_dims=True), tl.sum(odd_sums, 1, keep_dims=True))
    _store(sums.T, bias_ptr, out_ptr, first_column, columns, first_token, tokens, HAS_BIAS)


@triton.jit
def _take_lowest(
    value_ptr: tl.tensor, before_word_ptr: tl.tensor, words: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the value and the input at each word's lowest set bit, and the words with that bit cleared.

    An empty word gives a value and an input of zero.
    """
    live, below = words != 0, words - 1
    x = load_each(before_word_ptr + count_bits(words ^ below).to(tl.uint32), live)
    return load_each(value_ptr, live), x, words & below


@_product_kernel
def along_kept_values(
    values_ptr: tl.tensor,
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bitmask_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    start: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    tokens: tl.int32,
    part_length: tl.int32,
    HAS_BIAS: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`out = x @ W.T + bias`, with work only for the kept values. Each program handles one token.

    In each round, a thread clears the lowest set bit of its word, and multiplies the next value by the input
    of that bit's column. A tile needs as many rounds as its fullest word has set bits.
    """
    tl.static_assert(TOKENS == 1)
    first_row, token = _tile_and_tokens(rows, ROWS, TOKENS)
    words_ptr, x_ptr = bitmask_ptr.to(tl.pointer_type(tl.uint32)), x_ptr + token * columns
    begin = tl.program_id(1) * part_length
    end = tl.minimum(begin + part_length, columns)
    row_starts = start + tl.minimum(first_row + tl.arange(0, ROWS), rows - 1).to(tl.int64) * columns
    next_ptr = values_ptr + slots_at(words_ptr, block_starts_ptr, row_starts + begin, WORDS, BLOCK)
    sums = tl.zeros((ROWS, WORDS), tl.float32)
    # `zeros` sums zero times every input, so it becomes NaN if any input is inf or NaN. A bfloat16 inf or NaN
    # is still not finite when its bits are read as float16.
    HALF: tl.constexpr = x_ptr.dtype.element_ty.primitive_bitwidth == 16
    zeros = tl.zeros((32 * WORDS,), tl.float16 if HALF else tl.float32)

    next_words = load_words(words_ptr, row_starts + begin, end - begin, WORDS, ALIGNED)
    after = begin
    while after < end:
        words, first, after = next_words, after, after + 32 * WORDS
        next_words = load_words(words_ptr, row_starts + after, end - after, WORDS, ALIGNED)
        column = first + tl.arange(0, 32 * WORDS)
        inputs = tl.load(x_ptr + column, mask=column < columns, other=0).to(zeros.dtype, bitcast=True)
        zeros = tl.fma(inputs, tl.zeros_like(zeros), zeros)
        counts = count_bits(words)
        value_ptr = next_ptr[:, None] + (tl.cumsum(counts, 1) - counts)
        next_ptr += tl.sum(counts, 1)
        before_word_ptr = x_ptr + first + 32 * tl.arange(0, WORDS)[None, :] - 1
        done, rounds = 0, tl.max(counts)
        while done < rounds:
            # Two rounds at once, so that all their loads are issued before the first result is needed.
            weight, x, words = _take_lowest(value_ptr + done, before_word_ptr, words)
            next_weight, next_x, words = _take_lowest(value_ptr + done + 1, before_word_ptr, words)
            sums += converted(weight, x_ptr).to(tl.float32) * x.to(tl.float32)
            sums += converted(next_weight, x_ptr).to(tl.float32) * next_x.to(tl.float32)
            done += 2

    totals = tl.sum(sums, 1)
    if tl.sum(zeros) != 0:
        # A dense product multiplies an inf or NaN by the pruned entries too, which gives NaN.
        while begin < end:
            bit = tl.arange(0, 32)[:, None]
            where = begin + 32 * tl.arange(0, WORDS)[None, :] + bit
            inputs = tl.load(x_ptr + where, mask=where < columns, other=0).to(tl.float32)
            not_finite = tl.sum(tl.where(tl.abs(inputs) < float("inf"), 0, 1 << bit).to(tl.uint32), 0)
            kept = load_words(words_ptr, row_starts + begin, end - begin, WORDS, ALIGNED)
            totals += tl.sum(tl.where((not_finite[None, :] | kept) != kept, float("nan"), 0), 1)
            begin += 32 * WORDS
    _store(totals[:, None], bias_ptr, out_ptr, first_row, rows, token, tokens, HAS_BIAS)


@triton.jit(do_not_specialize=["parts"], do_not_specialize_on_alignment=["bias_ptr"])
def add_parts(
    parts_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts: tl.int32,
    length: tl.int64,
    outputs: tl.int32,
    HAS_BIAS: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`out = parts.sum(0) + bias`, where `parts` has the shape (parts, length) and the bias (outputs,).

    `length` is tokens x outputs. Each program handles TILE entries, and reads PARTS parts at a time.
    """
    where = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    sums = tl.zeros((PARTS, TILE), tl.float32)
    first = 0
    while first < parts:
        part = first + tl.arange(0, PARTS)[:, None]
        live = (part < parts) & (where < length)[None, :]
        sums += tl.load(parts_ptr + part * length + where[None, :], mask=live, other=0)
        first += PARTS
    totals = tl.sum(sums, 0)
    if HAS_BIAS:
        totals += tl.load(bias_ptr + where % outputs).to(tl.float32)
    tl.store(out_ptr + where, converted(totals, out_ptr), mask=where < length)
