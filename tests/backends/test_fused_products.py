"""Triton's fused products against float64 dense ones: on a GPU if there is one, and else interpreted."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as s
from torch import nn

import sparsetensor as st
from sparsetensor.backends import Matrix, Positions, triton_costs
from sparsetensor.backends.interface import ProductKind
from tests.backends.buffers import at_the_edge, encodings, far_bitmask, guarded, random_matrix
from tests.reference import DEVICE, assert_close, assert_equal, twins

triton_products = pytest.importorskip("sparsetensor.backends.triton_products")
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered")  # NumPy's, in the interpreter.

FLOAT32, FLOAT16, BFLOAT16 = ((dtype, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16))
# The values' dtype and the operands'. They differ under autocast.
DTYPE_PAIRS = [FLOAT32, FLOAT16, BFLOAT16, (torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)]
each_tiling = pytest.mark.parametrize(
    "number", range(5), ids=[f"{tiling.kernel}-{tiling.tokens}" for tiling in triton_costs.TILINGS[2]]
)


def run(number, matrix, x, bias=None, steps=None):
    """Multiply by one of the tilings. With `steps`, cut the inputs into parts of that many tiles."""
    tiling = triton_costs.TILINGS[x.itemsize][number]
    inputs, outputs = (matrix.rows, matrix.columns) if tiling.transposed else (matrix.columns, matrix.rows)
    plan = triton_costs.plan(tiling, matrix, len(x))
    if steps:
        length = steps * (tiling.rows if tiling.transposed else 32 * tiling.words)
        plan = plan._replace(parts=-(-inputs // length), part_length=length)
    out, is_guarded = guarded(len(x), outputs, dtype=x.dtype, device=DEVICE)
    x, bias = (None if tensor is None else at_the_edge(tensor.to(DEVICE)) for tensor in (x, bias))
    triton_products.FusedProduct(matrix, plan, len(x))(matrix.values, x, bias, out)
    assert is_guarded()
    return out.cpu()


def oriented(number, dense):
    """Return the matrix as (outputs, inputs) of this tiling's product."""
    return dense.T if triton_costs.TILINGS[2][number].transposed else dense


def check(number, matrix, dense, tokens, *, biased=True, steps=None):
    """Check that the product is the exact one, with float32 sums, rounded once."""
    weight = oriented(number, dense)
    x = torch.randn(tokens, weight.shape[1], dtype=dense.dtype)
    bias = torch.randn(len(weight), dtype=dense.dtype) if biased else None
    exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    # The interpreter rounds to bfloat16 by cutting digits off.
    rounding = 1 if dense.dtype is torch.bfloat16 and DEVICE.type == "cpu" else 0.5
    torch.testing.assert_close(
        run(number, matrix, x, bias, steps).double(),
        exact,
        rtol=rounding * torch.finfo(dense.dtype).eps,
        atol=32 * torch.finfo(torch.float32).eps * exact.abs().max().item() + 1e-7,
    )


@each_tiling
@settings(max_examples=settings().max_examples // 4)
@given(
    rows=s.integers(1, 20),
    columns=s.integers(1, 300) | s.sampled_from([32, 128, 1024, 1056, 1100]),
    density=s.sampled_from([0, 0.02, 0.1, 0.5, 1, "uneven"]),
    dtypes=s.sampled_from(DTYPE_PAIRS),
    start=s.sampled_from([0, 37, 64, 4000, 8195]),
    encoding=encodings,
    tokens=s.integers(1, 18),
    biased=s.booleans(),
    steps=s.sampled_from([None, 1, 2]),
    seed=s.integers(0, 2**31),
)
def test_any_product_is_the_dense_one(
    number, rows, columns, density, dtypes, start, encoding, tokens, biased, steps, seed
):
    torch.manual_seed(seed)
    matrix, dense, _ = random_matrix(rows, columns, density, dtypes, start, encoding, DEVICE)
    if dtypes == (torch.bfloat16, torch.float16):
        dense = dense.bfloat16().half()
    in_groups = triton_costs.TILINGS[2][number].tokens > 1
    check(number, matrix, dense, tokens if in_groups else 1 + tokens % 2, biased=biased, steps=steps)


@pytest.mark.slow
@each_tiling
def test_rows_longer_than_a_block_and_many_parts(number):
    shape = (70, 40) if triton_costs.TILINGS[2][number].transposed else (3, 4096 + 1024 + 7)
    matrix, dense, _ = random_matrix(*shape, 0.2, FLOAT16, start=5, device=DEVICE)
    check(number, matrix, dense, 1)
    check(number, matrix, dense, 1, steps=1)


@each_tiling
def test_a_matrix_beyond_two_billion_entries(number):
    start, mask = 2**31 + 4001, torch.rand(5, 70) < 0.3
    dense = torch.randn(5, 70) * mask
    indices = torch.cat([torch.tensor([3]), start + mask.flatten().nonzero().view(-1)])
    values = torch.cat([torch.ones(1), dense[mask], torch.zeros(1)]).to(DEVICE)
    check(number, Matrix(far_bitmask(indices, start + 500, DEVICE), values, start, 5, 70), dense, 1)


@pytest.mark.slow
@each_tiling
@pytest.mark.parametrize("dtypes", [FLOAT32, FLOAT16, BFLOAT16])
def test_inf_and_nan_spread_as_in_a_dense_product(number, dtypes):
    matrix, dense, _ = random_matrix(9, 37, 0.5, dtypes, device=DEVICE)
    weight = oriented(number, dense)
    x = torch.randn(4, weight.shape[1], dtype=dense.dtype)
    # The last is finite, though its bits would not be in float16.
    x[0, 8], x[1, 2], x[3, 1] = torch.inf, torch.nan, torch.finfo(x.dtype).max / 16
    exact = (x.double()[:, None] * weight.double()).sum(2).to(x.dtype)
    assert exact[0].isnan().any() and exact[0].isinf().any() and exact[2:].isfinite().all()
    torch.testing.assert_close(run(number, matrix, x), exact, equal_nan=True, rtol=0.01, atol=1e-3)


@each_tiling
def test_an_infinite_weight_stays_in_its_output(number):
    matrix, dense, mask = random_matrix(7, 40, 0.5, FLOAT32, device=DEVICE)
    matrix.values[[0, -2]] = torch.inf
    dense[mask] = matrix.values[:-1].cpu()
    x = torch.rand(1, oriented(number, dense).shape[1]) + 1
    torch.testing.assert_close(run(number, matrix, x), F.linear(x, oriented(number, dense)))


@each_tiling
def test_sums_are_float32_and_weights_are_rounded_as_autocast_rounds_them(number):
    # Each weight rounds to 1. Unrounded they would add 0.0625, and a float16 sum would lose them all.
    shape = oriented(number, torch.empty(1, 256)).shape
    matrix, _, _ = random_matrix(*shape, 1, (torch.float32, torch.float16), device=DEVICE)
    matrix.values[:-1] = 1 + 2**-12
    x = torch.ones(1, 256, dtype=torch.float16)
    x[0, 0] = 4096
    assert run(number, matrix, x, bias=torch.tensor([-4352.0], dtype=torch.float16)).item() == -1


def takes_fused_route(sparsity, dtype, tokens, *, transposed=False, kind=ProductKind.PLAIN):
    numel = 4096 * 14336
    positions = Positions(torch.empty(numel // 32), numel, int(numel * (1 - sparsity)), is_bitmask=True)
    matrix = Matrix(positions, torch.empty(0, dtype=dtype), 0, 4096, 14336)
    if not triton_products.sparse_pays(matrix, dtype, tokens, kind, transposed=transposed):
        return None
    return triton_costs.cheapest_plan(matrix, dtype, tokens, transposed=transposed).tiling[:2]


def test_the_default_route_follows_the_counts():
    assert takes_fused_route(0.5, torch.bfloat16, 1) == ("along_rows", 1)
    assert takes_fused_route(0.9, torch.bfloat16, 1) == ("along_kept_values", 1)
    assert takes_fused_route(0.5, torch.bfloat16, 16) == ("along_rows", 16)
    assert takes_fused_route(0.5, torch.float16, 9, transposed=True) == ("across_rows", 16)
    assert takes_fused_route(0.5, torch.float32, 1, transposed=True) == ("across_rows", 1)
    assert takes_fused_route(0.5, torch.float32, 2) == ("along_rows", 1)
    assert takes_fused_route(0.5, torch.float32, 16) is None
    assert takes_fused_route(0.9, torch.bfloat16, 17) is None
    assert takes_fused_route(0.9, torch.float64, 1) is None
    assert takes_fused_route(0.9, torch.bfloat16, 1, kind=ProductKind.GENERAL) is None


def test_a_matrix_that_is_mostly_padding_takes_the_dense_route():
    matrix, _, _ = random_matrix(4096, 24, 0.5, BFLOAT16)
    assert not triton_products.sparse_pays(matrix, torch.bfloat16, 1, ProductKind.PLAIN, transposed=False)


class BothWays(nn.Module):
    """Multiplies by one weight as `nn.Linear` does, and by another as GPT-2's `Conv1D` does."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(70, 24)
        self.weight, self.bias = nn.Parameter(torch.randn(24, 33) / 5), nn.Parameter(torch.randn(33))

    def forward(self, x):
        return torch.addmm(self.bias, self.linear(x).flatten(0, 1), self.weight)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_sparse_route_makes_no_dense_copy(compiled, autocast, dense_copies):
    torch.compiler.reset()
    with st.backend("triton"), st.route("sparse"):
        model, reference = twins(BothWays().to(DEVICE).requires_grad_(False))
        forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        x = torch.randn(1, 3, 70, device=DEVICE, requires_grad=True)
        results = []
        for module in (reference.model, forward, forward):
            if len(results) == 2:  # Only the last call counts: a tracer scatters its fake tensors.
                dense_copies.clear()
            with torch.autocast(DEVICE.type, torch.float16, enabled=autocast):
                out = module(x)
            results.append((out, *torch.autograd.grad(out.float().square().sum(), x)))
    assert not dense_copies
    for theirs, _, ours in zip(*results):
        assert ours.dtype == theirs.dtype
        assert_close(ours.to(out.dtype), theirs.to(out.dtype))


def test_calls_without_a_fused_kernel_take_the_dense_route():
    with st.backend("triton"), st.route("sparse"):
        model, reference = twins(nn.Sequential(nn.Embedding(9, 70), BothWays()).to(DEVICE))
        ids = torch.tensor([[1, 8]], device=DEVICE)
        for module in (model, reference.model):
            module(ids).square().sum().backward()
        for ours, theirs in zip(model.parameters(), reference.model.parameters()):
            assert_close(ours.grad, theirs.grad)
        assert_close(copy.deepcopy(model).double()(ids), reference.model.double()(ids))
        assert model[1].linear(torch.empty(0, 70, device=DEVICE)).shape == (0, 24)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("density", [0.5, 0.1, 0.01])
@pytest.mark.parametrize("tokens", [1, 5])
@torch.no_grad()
def test_a_large_product_repeats_its_bits_in_a_cuda_graph(density, tokens):
    layer = nn.Linear(4096, 1000, device=DEVICE, dtype=torch.bfloat16)
    model, reference = twins(layer, {"weight": torch.rand(1000, 4096, device=DEVICE) < density})
    x, graph = torch.randn(tokens, 4096, device=DEVICE, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with st.route("sparse"):
        model(x) @ model.weight  # Kernels are compiled outside the capture.
        with torch.cuda.graph(graph):
            out = model(x) @ model.weight
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert_equal(out, model(x) @ model.weight)
            assert_close(out, reference.model(x) @ reference.model.weight)
