"""The CPU's sparse products against float64 dense ones."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as s

from sparsetensor.backends import Positions, cpu
from sparsetensor.backends.interface import Matrix
from tests.processes import run_python
from tests.reference import assert_close, assert_equal

dtypes = s.sampled_from([torch.float32, torch.float64])
sides = s.integers(1, 70) | s.sampled_from([16, 64, 130])
densities = s.sampled_from([0, 0.02, 0.1, 0.5, 1, "uneven"])
seeds = s.integers(0, 2**31)


def random_matrix(rows, columns, density, dtype, start=0, index_dtype=torch.int32):
    """A matrix with other kept entries before and after it in its buffer, its dense form, and its mask."""
    if density == "uneven":
        density = (torch.rand(rows, 1) * torch.rand(1, columns)).square().mul(3) * (torch.rand(rows, 1) < 0.7)
    mask = torch.rand(rows, columns) < density
    kept = torch.cat([torch.rand(start) < 0.5, mask.flatten(), torch.rand(start) < 0.5])
    buffer = torch.randn(len(kept), dtype=dtype) * kept
    positions = Positions(kept.nonzero().view(-1).to(index_dtype), len(kept))
    matrix = Matrix(positions, torch.cat([buffer[kept], buffer.new_zeros(1)]), start, rows, columns)
    return matrix, buffer[start : start + rows * columns].view(rows, columns), mask


def guarded(*shape, dtype):
    """A tensor of NaN, and a check that nothing was written on either side of it."""
    memory = torch.full((torch.Size(shape).numel() + 200,), torch.nan, dtype=dtype)
    return memory[100:-100].view(shape), lambda: memory[:100].isnan().all() and memory[-100:].isnan().all()


def check_multiply(matrix, dense, mask, transposed, batch, length, product=True, sample=True, biased=True):
    dtype, (lines, features) = dense.dtype, dense.T.shape if transposed else dense.shape
    source, partner = (torch.randn(batch, side, length, dtype=dtype) for side in (features, lines))
    bias = torch.randn(lines, dtype=dtype) if biased and product else None
    (out, out_is_whole), (sampled, sampled_is_whole) = (
        guarded(*shape, dtype=dtype) for shape in (partner.shape, matrix.values.shape)
    )
    wanted = out if product else None, partner if sample else None, sampled if sample else None
    assert cpu.multiply(matrix, transposed, length, source, bias, *wanted)
    assert out_is_whole() and sampled_is_whole()
    if product:
        expected = (dense.T if transposed else dense).double() @ source.double()
        assert_close(
            out, (expected if bias is None else expected + bias[:, None]).to(dtype), 16 + features // 1000
        )
    if sample:
        outer = torch.einsum("bol,bil->oi", partner.double(), source.double())
        expected = torch.zeros_like(sampled)
        first = int((matrix.positions.indices < matrix.start).sum())
        expected[first : first + int(mask.sum())] = (outer.T if transposed else outer)[mask]
        assert_close(sampled, expected, ulps=64)
    return out, sampled


@settings(max_examples=settings().max_examples * 4)
@given(
    sides,
    sides,
    densities,
    dtypes,
    s.sampled_from([0, 37]),
    s.booleans(),
    s.tuples(s.just(1) | s.integers(1, 200), s.just(1)) | s.tuples(s.integers(1, 4), s.integers(1, 100)),
    s.sampled_from([(True, True), (True, False), (False, True)]),
    s.booleans(),
    seeds,
)
def test_multiply(rows, columns, density, dtype, start, transposed, tokens, wanted, biased, seed):
    torch.manual_seed(seed)
    check_multiply(*random_matrix(rows, columns, density, dtype, start), transposed, *tokens, *wanted, biased)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tokens", [(1, 1), (20, 1), (150, 1), (3, 49)])
@pytest.mark.parametrize(
    ("shape", "density"), [((300, 4500), 0.1), ((4500, 300), "uneven"), ((9, 50_000), 0.3)]
)
def test_several_panels_give_the_same_bits_on_any_number_of_threads(
    two_threads, shape, density, tokens, transposed
):
    matrix, results = random_matrix(*shape, density, torch.float32, start=5), []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        results.append(check_multiply(*matrix, transposed, *tokens))
    for one, two in zip(*results):
        assert_equal(one, two)


def test_64_bit_indices():
    matrix, dense, mask = random_matrix(40, 50, 0.3, torch.float32, index_dtype=torch.int64)
    far = Positions(matrix.positions.indices + 2**33, 2**33 + 2000)
    for transposed, tokens in itertools.product((False, True), (3, 70)):
        check_multiply(matrix._replace(positions=far, start=2**33), dense, mask, transposed, tokens, 1)


def test_other_register_widths_and_many_threads():
    source = """
        import itertools, torch
        from sparsetensor.backends.cpu.vectors import REGISTER_BYTES
        from tests.backends.test_products import check_multiply, random_matrix
        torch.set_num_threads(7)
        torch.manual_seed(0)
        for shape, transposed, tokens in itertools.product([(40, 9000), (900, 700)], [False, True], [3, 70]):
            check_multiply(*random_matrix(*shape, "uneven", torch.float32), transposed, tokens, 1)
        print(REGISTER_BYTES)
    """
    assert run_python(source, NUMBA_CPU_NAME="generic", NUMBA_NUM_THREADS="7").strip() == "32"


@pytest.mark.parametrize("flaw", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("tokens", [1, 100])
def test_a_source_that_is_not_finite_is_declined(flaw, tokens):
    matrix, _, _ = random_matrix(5, 70, 0.2, torch.float32)
    source, out = torch.full((tokens, 70, 1), 3e38), torch.zeros(tokens, 5, 1)
    assert cpu.multiply(matrix, False, 1, source, None, out, None, None)
    source[-1, -1] = flaw
    assert not cpu.multiply(matrix, False, 1, source, None, out.zero_(), None, None)
    assert not out.any()


@given(sides, sides, densities, dtypes, s.sampled_from([0, 37]), s.sampled_from([1, 9, 1500]), seeds)
def test_look_up_and_add_rows(rows, columns, density, dtype, start, count, seed):
    torch.manual_seed(seed)
    matrix, dense, mask = random_matrix(rows, columns, density, dtype, start)
    ids, (out, is_whole) = torch.randint(rows, (count,)), guarded(count, columns, dtype=dtype)
    cpu.look_up(matrix, ids, out)
    assert_equal(out, dense[ids])
    assert is_whole()

    added = torch.randn(count, columns, dtype=dtype)
    cpu.add_rows(matrix, ids, added, 0)
    cpu.look_up(matrix, torch.arange(rows), result := torch.empty_like(dense))
    assert_close(result, dense.index_add(0, ids[ids != 0], added[ids != 0]) * mask)
