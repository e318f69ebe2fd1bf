"""Every backend against NumPy indexing, and so against each other, bit for bit."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as s

import sparsetensor as st
from sparsetensor.backends import Positions, backend_for
from sparsetensor.backends.interface import bits
from sparsetensor.backends.positions import BLOCK, PIECE
from tests.backends.buffers import at_the_edge, encoded, encodings, far_bitmask
from tests.reference import BACKENDS, DTYPES, assert_equal

each_backend = pytest.mark.parametrize(("name", "device"), BACKENDS, ids=[name for name, _ in BACKENDS])
sizes = (
    s.integers(1, 40)
    | s.sampled_from([1024 - 1, 1024, BLOCK - 1, BLOCK, BLOCK + 1])
    | s.integers(1, 3 * BLOCK)
)
densities = s.sampled_from([0, 0.001, 0.1, 0.5, 0.99, 1])
seeds = s.integers(0, 2**31)
cuts = s.just(0) | s.integers(0, 3 * BLOCK)
GUARD = 64


def noise(count, dtype, device):
    """Return random bit patterns, which include NaNs with payloads."""
    return (
        torch.randint(256, (max(count, 1) * dtype.itemsize,), dtype=torch.uint8)
        .view(dtype)[:count]
        .to(device)
    )


def array(tensor):
    return bits(tensor).cpu().numpy().copy()


def random_mask(numel, density):
    return torch.rand(numel) < density


def check_writes(kernel, expected, dtype, device):
    """Check that the kernel writes `expected` over noise, and nothing on either side of it."""
    memory = noise(len(expected) + 2 * GUARD, dtype, device)
    wanted = array(memory)
    wanted[GUARD:-GUARD] = expected
    kernel(memory[GUARD:-GUARD])
    np.testing.assert_array_equal(array(memory), wanted)


def check_scatter_and_gather(kernels, kept, encoding, device, dtype, start, stop, *, zero_background=False):
    positions, indices = encoded(kept, encoding, device), np.flatnonzero(kept)
    values = at_the_edge(noise(positions.nnz + 1, dtype, device))
    if zero_background:
        values[-1] = 0
    expected = np.full(positions.numel, array(values)[-1])
    expected[indices] = array(values)[:-1]
    check_writes(
        lambda out: kernels.scatter(values, positions, out, start), expected[start:stop], dtype, device
    )

    dense = at_the_edge(noise(positions.numel, dtype, device))
    expected = np.append(array(dense)[indices], array(dense).dtype.type(0))
    check_writes(lambda out: kernels.gather(dense, positions, out), expected, dtype, device)


@each_backend
@given(sizes, densities, s.sampled_from([*DTYPES, torch.uint8]), encodings, s.booleans(), seeds, cuts, cuts)
@example(
    numel=3 * BLOCK,
    density=0.5,
    dtype=torch.float32,
    encoding="bitmask",
    zero_background=False,
    seed=0,
    head=BLOCK + 5,
    tail=3,
)
def test_scatter_and_gather(name, device, numel, density, dtype, encoding, zero_background, seed, head, tail):
    torch.manual_seed(seed)
    start = head % numel
    stop = numel - tail % (numel - start)
    kept = random_mask(numel, density)
    with st.backend(name):
        check_scatter_and_gather(
            backend_for(device), kept, encoding, device, dtype, start, stop, zero_background=zero_background
        )


NARROW = [torch.float32, torch.float16, torch.bfloat16]


def check_conversion(kernels, kept, encoding, device, source, target, numbers):
    positions, nnz = encoded(kept, encoding, device), int(kept.sum())
    numbers, kept = numbers.to(device, source), kept.to(device)
    values = torch.cat([numbers[kept], numbers[:1]])
    kernels.scatter(values, positions, dense := torch.empty_like(numbers, dtype=target), 0)
    assert_equal(dense, numbers.where(kept, numbers[0]).to(target))
    kernels.gather(numbers, positions, values := dense.new_ones(nnz + 1))
    assert_equal(values, torch.cat([numbers[kept].to(target), dense.new_zeros(1)]))


@each_backend
@settings(max_examples=40)
@given(sizes, densities, s.permutations(NARROW), encodings, seeds)
def test_scatter_and_gather_convert_as_torch_does(name, device, numel, density, dtypes, encoding, seed):
    torch.manual_seed(seed)
    numbers = noise(numel, dtypes[0], "cpu")
    if dtypes[0] is torch.float32:  # Ties, which round to even.
        bits(numbers)[::3] &= -0x8000
        bits(numbers)[1::7], bits(numbers)[2::7] = 0x7F800001, 0x7FFFFFFF  # NaNs that rounding would lose.
    if name == "triton" and device.type == "cpu":  # The interpreter does not round to bfloat16.
        numbers = torch.randint(-128, 128, (numel,)) / 8
    with st.backend(name):
        check_conversion(
            backend_for(device), random_mask(numel, density), encoding, device, *dtypes[:2], numbers
        )


@pytest.mark.parametrize("encoding", ["bitmask", torch.int32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("numel", "start"), [(700_001, 12_345), (9_000_001, 77), (9_000_001, 64)])
def test_cpu_kernels_on_two_threads(two_threads, dtype, numel, start, encoding):
    device, kept = torch.device("cpu"), random_mask(numel, 0.2)
    check_scatter_and_gather(backend_for(device), kept, encoding, device, dtype, start, numel - 5)


def test_plain_torch_walks_a_large_bitmask_in_pieces():
    device, kept = torch.device("cpu"), random_mask(2 * PIECE + 77, 0.2)
    with st.backend("torch"):
        kernels = backend_for(device)
        check_scatter_and_gather(kernels, kept, "bitmask", device, torch.float16, 5000, len(kept) - 5)


@each_backend
@pytest.mark.parametrize("numel", [2**31 - 1, 2**32 + 5000])
def test_the_end_of_a_bitmask_beyond_32_bits(name, device, numel):
    positions = far_bitmask(torch.tensor([3, 2**31 - 2**20, numel - 4000, numel - 1]), numel, device)
    values = torch.tensor([11, 22, 33, 44, 0], dtype=torch.uint8, device=device)
    with st.backend(name):
        backend_for(device).scatter(values, positions, tail := values.new_ones(4500), numel - 4500)
    assert tail.nonzero().view(-1).tolist() == [500, 4499]
    assert tail[[500, 4499]].tolist() == [33, 44]


@each_backend
@pytest.mark.parametrize("numel", [2**31 - 1, 2**31 + 5000, 2**32 + 5000])
def test_offsets_beyond_32_bits(name, device, numel):
    """The big buffer is never filled, so on the CPU it takes only the pages that are touched."""
    indices = torch.tensor([3, 2**31 - 2**20, numel - 4000, numel - 1], device=device)
    positions = Positions(indices.int() if numel < 2**31 else indices, numel, 4, is_bitmask=False)
    values = torch.tensor([11, 22, 33, 44, 0], dtype=torch.uint8, device=device)
    dense = torch.empty(numel, dtype=torch.uint8, device=device)
    with st.backend(name):
        kernels = backend_for(device)
        tail = values.new_ones(4500)
        kernels.scatter(values, positions, tail, numel - 4500)
        assert tail.nonzero().view(-1).tolist() == [500, 4499]
        assert tail[[500, 4499]].tolist() == [33, 44]

        dense[indices] = torch.tensor([4, 5, 6, 7], dtype=torch.uint8, device=device)
        kernels.gather(dense, positions, values)
        assert values.tolist() == [4, 5, 6, 7, 0]


def check_nonzeros(kernels, numel, density, dtype, device):
    dense = bits(noise(numel, dtype, device)) * (torch.rand(numel) < density).to(device)
    flags = array(dense) != 0
    marks = np.packbits(np.pad(flags, (0, -numel % 64)), bitorder="little")
    counts = np.pad(flags, (0, -numel % BLOCK)).reshape(-1, BLOCK).sum(1)
    bitmask, starts, values = (
        torch.from_numpy(one).to(device) for one in (marks, counts.cumsum() - counts, array(dense)[flags])
    )
    check_writes(lambda out: kernels.mark(dense, out), marks, torch.uint8, device)
    check_writes(lambda out: kernels.count(bitmask, out), counts, torch.int64, device)
    check_writes(
        lambda out: kernels.compress(dense, bitmask, starts, out), array(values), dense.dtype, device
    )
    check_writes(lambda out: kernels.expand(values, bitmask, starts, out), array(dense), dense.dtype, device)


@each_backend
@settings(max_examples=50)
@given(sizes, densities, s.sampled_from([*DTYPES, torch.uint8]), seeds)
def test_a_bitmask_and_the_nonzeros(name, device, numel, density, dtype, seed):
    torch.manual_seed(seed)
    with st.backend(name):
        check_nonzeros(backend_for(device), numel, density, dtype, device)


def test_a_bitmask_and_the_nonzeros_on_two_threads(two_threads):
    check_nonzeros(backend_for(torch.device("cpu")), 700_001, 0.3, torch.float32, "cpu")
