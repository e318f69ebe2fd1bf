"""The CPU's sparse products against float64 dense ones."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as s

from sparsetensor.backends import Positions, cpu
from sparsetensor.backends.cpu import few_tokens, tiled
from sparsetensor.backends.cpu.floats import STORED_AS
from tests.backends.buffers import at_the_edge, encodings, far_bitmask, guarded, random_matrix
from tests.reference import DTYPES, assert_close, assert_equal

# The values' dtype and the operands'. The last is autocast. The portable path has no products in float16.
NARROW_PAIRS = [(one, one) for one in DTYPES[1:] if one in STORED_AS] + [(torch.float32, torch.bfloat16)]
FLOAT32, BFLOAT16 = (torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16)
dtype_pairs = s.sampled_from([(torch.float64, torch.float64), *NARROW_PAIRS])
sides = s.integers(1, 70) | s.sampled_from([16, 64, 128, 130])
densities = s.sampled_from([0, 0.02, 0.1, 0.5, 1, "uneven"])
starts = s.sampled_from([0, 37, 64])
seeds = s.integers(0, 2**31)


def assert_rounded_once(actual, exact, dtype, ulps):
    """Sums are kept in float32 at least, so a 16-bit result is off by its own last rounding alone."""
    if dtype.itemsize > 2:
        return assert_close(actual, exact.to(dtype), ulps)
    slack = ulps * torch.finfo(torch.float32).eps * exact.abs().max().item() + 1e-7
    torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=slack)


def check_multiply(
    matrix,
    dense,
    mask,
    *,
    transposed,
    batch,
    length=1,
    spmm=True,
    sddmm=True,
    biased=True,
    multiply=tiled.multiply,
):
    """Check the product (`spmm`) and the values' gradient (`sddmm`) against float64, and return both."""
    dtype, (lines, features) = dense.dtype, dense.T.shape if transposed else dense.shape
    source, other_operand = (
        at_the_edge(torch.randn(batch, side, length, dtype=dtype)) for side in (features, lines)
    )
    bias = at_the_edge(torch.randn(lines, dtype=dtype)) if biased and spmm else None
    out, out_is_guarded = guarded(*other_operand.shape, dtype=dtype)
    values_grad, grad_is_guarded = guarded(*matrix.values.shape, dtype=matrix.values.dtype)
    assert multiply(
        matrix,
        source,
        transposed=transposed,
        length=length,
        bias=bias,
        out=out if spmm else None,
        other_operand=other_operand if sddmm else None,
        values_grad=values_grad if sddmm else None,
    )
    assert out_is_guarded() and grad_is_guarded()
    if spmm:
        exact = (dense.T if transposed else dense).double() @ source.double()
        assert_rounded_once(
            out, exact if bias is None else exact + bias[:, None], dtype, 16 + features // 1000
        )
    if sddmm:
        outer = torch.einsum("bol,bil->oi", other_operand.double(), source.double())
        exact, first = (
            torch.zeros_like(values_grad, dtype=torch.float64),
            matrix.positions.slot_at(matrix.start),
        )
        exact[first : first + int(mask.sum())] = (outer.T if transposed else outer)[mask]
        assert_rounded_once(values_grad, exact, dtype, 64)
    return out, values_grad


def by_few_tokens(matrix, source, *, transposed, out, bias=None, **_):
    prepared = few_tokens.FewTokens(matrix, source.dtype, len(source), transposed=transposed)
    prepared(matrix.values, source, bias, out)
    return True


def check_few_tokens(matrix, *, transposed, tokens, biased=True):
    out, _ = check_multiply(
        *matrix, transposed=transposed, batch=tokens, sddmm=False, biased=biased, multiply=by_few_tokens
    )
    return out


@settings(max_examples=settings().max_examples * 4)
@given(
    sides,
    sides,
    densities,
    dtype_pairs,
    starts,
    encodings,
    s.booleans(),
    s.tuples(s.integers(1, 8) | s.integers(1, 200), s.just(1))
    | s.tuples(s.integers(1, 4), s.integers(1, 100)),
    s.sampled_from([(True, True), (True, False), (False, True)]),
    s.booleans(),
    seeds,
)
def test_tiled_products(
    rows, columns, density, dtypes, start, encoding, transposed, tokens, wanted, biased, seed
):
    torch.manual_seed(seed)
    matrix = random_matrix(rows, columns, density, dtypes, start, encoding)
    (batch, length), (spmm, sddmm) = tokens, wanted
    check_multiply(
        *matrix, transposed=transposed, batch=batch, length=length, spmm=spmm, sddmm=sddmm, biased=biased
    )


@settings(max_examples=settings().max_examples * 3)
@given(
    sides,
    sides,
    densities,
    s.sampled_from(NARROW_PAIRS),
    starts,
    encodings,
    s.booleans(),
    s.just(1) | s.integers(1, 13),
    s.booleans(),
    seeds,
)
def test_products_of_a_few_tokens(
    rows, columns, density, dtypes, start, encoding, transposed, tokens, biased, seed
):
    torch.manual_seed(seed)
    matrix = random_matrix(rows, columns, density, dtypes, start, encoding)
    check_few_tokens(matrix, transposed=transposed, tokens=tokens, biased=biased)


@given(sides, sides, s.sampled_from([0.02, 0.5, 1]), starts, s.booleans(), seeds)
def test_a_nan_weight_reaches_only_its_own_output(rows, columns, density, start, transposed, seed):
    """A step that runs past a row's end meets zeros in the input, which hide any finite weight there."""
    torch.manual_seed(seed)
    matrix, dense, mask = random_matrix(rows, columns, density, FLOAT32, start)
    dense[mask & (torch.rand(rows, 1) < 0.5)] = torch.nan
    first, kept = matrix.positions.slot_at(start), dense[mask]
    matrix.values.fill_(torch.nan)[first : first + len(kept)] = kept
    weight = dense.T if transposed else dense
    source, out = dense.new_ones(1, weight.shape[1]), dense.new_empty(len(weight))
    by_few_tokens(matrix, source, transposed=transposed, out=out)
    assert_equal(out.isnan(), weight.isnan().any(1))


@settings(max_examples=settings().max_examples // 2)
@given(
    s.sampled_from([(300, 4500), (4500, 320), (9, 50_000), (1200, 1200)]),
    s.sampled_from([0.01, 0.1, 0.6, "uneven"]),
    s.sampled_from([FLOAT32, BFLOAT16]),
    encodings,
    s.booleans(),
    s.sampled_from([(1, 1), (6, 1), (20, 1), (70, 1), (2, 49)]),
    seeds,
)
def test_large_products_give_the_same_bits_on_any_number_of_threads(
    two_threads, shape, density, dtypes, encoding, transposed, tokens, seed
):
    torch.manual_seed(seed)
    matrix, results = random_matrix(*shape, density, dtypes, 8, encoding), []
    batch, length = tokens
    for threads in (2, 1):
        torch.set_num_threads(threads)
        torch.manual_seed(seed)
        results.append([*check_multiply(*matrix, transposed=transposed, batch=batch, length=length)])
        results[-1].append(check_few_tokens(matrix, transposed=transposed, tokens=min(batch, 9)))
    for one, two in zip(*results):
        assert_equal(one, two)


@settings(max_examples=settings().max_examples // 2)
@given(
    s.integers(4096, 7000),
    sides,
    s.sampled_from([0.02, 0.3, "uneven"]),
    s.sampled_from([FLOAT32, BFLOAT16]),
    starts,
    encodings,
    s.sampled_from([(70, 1), (2, 49)]),
    s.booleans(),
    seeds,
)
def test_a_tall_matrix_carries_its_sums_from_slab_to_slab(
    rows, columns, density, dtypes, start, encoding, tokens, sddmm, seed
):
    torch.manual_seed(seed)
    assert len(tiled._slabs(rows, columns)) > 1
    matrix, (batch, length) = random_matrix(rows, columns, density, dtypes, start, encoding), tokens
    check_multiply(*matrix, transposed=True, batch=batch, length=length, sddmm=sddmm)


def test_a_nan_in_the_last_slab_is_declined():
    matrix, _, _ = random_matrix(5000, 8, 0.2, FLOAT32)
    source, out = torch.randn(70, 5000, 1), torch.zeros(70, 8, 1)
    source[-1, -1] = torch.nan
    assert not tiled.multiply(matrix, source, transposed=True, length=1, out=out) and not out.any()


@pytest.mark.parametrize("is_bitmask", [False, True])
def test_a_matrix_beyond_32_bits(is_bitmask):
    matrix, dense, mask = random_matrix(40, 50, 0.3, FLOAT32, encoding=torch.int64)
    indices, numel = matrix.positions.code + 2**33, 2**33 + 2000
    far = (
        far_bitmask(indices, numel)
        if is_bitmask
        else Positions(indices, numel, len(indices), is_bitmask=False)
    )
    moved = matrix._replace(positions=far, start=2**33), dense, mask
    for transposed, tokens in itertools.product((False, True), (3, 70)):
        check_multiply(*moved, transposed=transposed, batch=tokens)
        check_few_tokens(moved, transposed=transposed, tokens=tokens)


@pytest.mark.parametrize("nonfinite", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("dtypes", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("tokens", [1, 100])
def test_inf_or_nan_in_the_source_is_declined_by_tiles_and_spreads_over_a_few_tokens(
    nonfinite, dtypes, tokens
):
    matrix, dense, _ = random_matrix(5, 70, 0.2, dtypes)
    source, out = torch.full((tokens, 70, 1), 3e38, dtype=dense.dtype), dense.new_zeros(tokens, 5, 1)
    assert tiled.multiply(matrix, source, transposed=False, length=1, out=out)
    source.normal_()[-1, -1] = nonfinite
    assert not tiled.multiply(matrix, source, transposed=False, length=1, out=out.zero_())
    assert not out.any()
    by_few_tokens(matrix, source, transposed=False, out=out)
    assert_close(out, (dense.double() @ source.double()).to(out.dtype))


@given(
    sides | s.just(5000),
    sides,
    densities,
    s.sampled_from(DTYPES),
    starts,
    encodings,
    s.sampled_from([1, 9, 1500]),
    seeds,
)
def test_look_up_and_sum_rows(columns, rows, density, dtype, start, encoding, count, seed):
    torch.manual_seed(seed)
    count = min(count, 200_000 // columns)
    matrix, dense, mask = random_matrix(rows, columns, density, (dtype, dtype), start, encoding)
    ids, (out, is_guarded) = torch.randint(rows, (count,)), guarded(count, columns, dtype=dtype)
    cpu.look_up(matrix, ids, out)
    assert_equal(out, dense[ids])
    assert is_guarded()

    added = torch.randn(count, columns, dtype=dtype)
    matrix.values.zero_()
    cpu.sum_rows(matrix, ids, added, padding_id=0)
    cpu.look_up(matrix, torch.arange(rows), result := torch.empty_like(dense))
    exact = torch.zeros(rows, columns, dtype=torch.float64).index_add(
        0, ids[ids != 0], added[ids != 0].double()
    )
    assert_rounded_once(result, exact * mask, dtype, 64)
