"""Top-k selection with error feedback, in one process, on every backend."""

import random
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as s

import sparsetensor as st
from sparsetensor.backends import Candidates, backend_for
from sparsetensor.distributed.selection import METHODS, Feedback
from tests.reference import BACKENDS, DEVICE, DTYPES, assert_equal

backends = pytest.mark.parametrize(("backend", "device"), BACKENDS)


def selected(gradient, residual, factors, room, tie_slots):
    slots, residual = room + tie_slots, residual.clone()
    indices = residual.new_zeros(slots, dtype=torch.int64)
    found = Candidates(residual.new_zeros(slots), indices, indices.new_zeros(3), tie_slots)
    backend_for(residual.device).threshold_select(gradient, residual, residual.new_tensor(factors), found)
    return residual, found


def check_selection(device, length, dtype, keep, threshold, room):
    wide = torch.promote_types(dtype, torch.float32)
    gradient, old = (torch.randint(-4, 5, (length,)).to(device, one) for one in (dtype, wide))
    not_finite = torch.rand(length, device=device) < 0.02
    gradient[not_finite] = torch.tensor([torch.inf, -torch.inf, torch.nan]).to(gradient)[
        torch.randint(3, (int(not_finite.sum()),))
    ]
    residual, found = selected(gradient, old, [keep, 0.5, threshold], room, room)
    assert_equal(residual, old * keep + gradient.masked_fill(not_finite, 0) * 0.5)
    above, tied = residual.abs() > threshold, (residual.abs() == threshold) & (residual != 0)
    counted_above, counted_tied, counted_not_finite = found.counts
    assert counted_above == above.sum() and counted_not_finite == not_finite.sum()
    assert min(room, tied.sum()) <= counted_tied <= tied.sum()
    for chosen, values, indices in zip((above, tied), found.values.split(room), found.indices.split(room)):
        count = min(room, int(chosen.sum()))
        assert torch.equal(indices[:count], chosen.nonzero().view(-1)[:count]) and not indices[count:].any()
        assert torch.equal(values[:count], residual[indices[:count]]) and not values[count:].any()


@backends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(
    s.integers(1, 70) | s.sampled_from([1024, 2500]),
    s.sampled_from(DTYPES),
    s.sampled_from([0, 1]),
    s.sampled_from([0, 2, 4.25, 9]),
    s.sampled_from([1, 5, 3000]),
    s.integers(0, 2**31),
)
def test_the_fused_pass(backend, device, length, dtype, keep, threshold, room, seed):
    torch.manual_seed(seed)
    with st.backend(backend):
        check_selection(device, length, dtype, keep, threshold, room)


@pytest.mark.parametrize("room", [100, 30_000, 200_001])
def test_the_fused_pass_on_two_threads(room, two_threads):
    check_selection("cpu", 200_001, torch.float32, 1, 4, room)


@pytest.fixture
def shuffled_programs(monkeypatch):
    """Have Triton's interpreter run each launch's programs in a new order, as a GPU may."""
    builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
    set_index, order, shuffler = builder.set_grid_idx, [], random.Random(0)

    def set_shuffled_index(x, y, z):
        if x == 0:
            order[:] = shuffler.sample(range(builder.grid_dim[0]), builder.grid_dim[0])
        set_index(order[x], y, z)

    monkeypatch.setattr(builder, "set_grid_idx", set_shuffled_index)


@pytest.mark.parametrize("room", [5, 700, 6000])
def test_the_earliest_entries_get_the_slots_in_any_order_of_programs(room, shuffled_programs):
    with st.backend("triton"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        check_selection(DEVICE, 5500, torch.float32, 1, 4, room)


def selections(gradients, k):
    """Return all that `by_threshold` gives and leaves behind over some steps."""
    one, generator = gradients[0].new_ones(()), torch.Generator(gradients[0].device).manual_seed(0)
    feedback = Feedback(torch.zeros_like(gradients[0]), one, one / 3)
    return [METHODS["threshold"](gradient, feedback, k, generator) for gradient in gradients], feedback


@pytest.fixture(params=["many ties", "more candidates than room"])
def make(request, monkeypatch):
    """Return a function that makes a gradient on which the order of the candidates matters."""
    if request.param == "many ties":
        return lambda n: (4 * torch.randn(n)).round()
    monkeypatch.setattr("sparsetensor.distributed.selection._OVERSHOOT", 8)
    return torch.randn


def test_a_selection_does_not_depend_on_the_order_of_programs(make, shuffled_programs):
    gradients, results = [make(6000).to(DEVICE) for _ in range(3)], []
    for backend in ("torch", "triton"):
        with st.backend(backend):
            results.append(selections(gradients, 40))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_selection_does_not_depend_on_the_number_of_threads(make, two_threads):
    gradients = [make(200_001) for _ in range(3)]
    with st.backend("torch"):
        expected = selections(gradients, 200)
    for threads in (2, 1):
        torch.set_num_threads(threads)
        torch.testing.assert_close(selections(gradients, 200), expected, rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_no_method_reads_a_value_on_the_host(method):
    """A meta tensor has no values, so any op that would wait for a GPU raises."""
    gradient, one = torch.empty(5000, device="meta"), torch.ones((), device="meta")
    feedback, generator = Feedback(gradient.clone(), one, one), MetaGenerator()
    assert METHODS[method](gradient, feedback, 50, generator).indices.shape == (50,)


class MetaGenerator(torch.Generator):
    device = torch.device("meta")


def run(gradients, k, method="threshold"):
    """Return what each step takes, as a dense vector, and the feedback after the last step."""
    one, generator = torch.ones(()), torch.Generator().manual_seed(0)
    feedback = Feedback(torch.zeros_like(gradients[0]), one, one)
    sent = []
    for gradient in gradients:
        values, indices, not_finite = METHODS[method](gradient, feedback, k, generator)
        assert len(values) == k and not not_finite
        sent.append(torch.zeros_like(gradient).index_add_(0, indices, values))
    return sent, feedback


N, K = 200_000, 200
GRADIENTS = {
    "normal": lambda: torch.randn(N),
    "heavy-tailed": lambda: torch.empty(N).cauchy_(),
    "one loud layer": lambda: torch.randn(N) * torch.where(torch.arange(N) > N - 900, 1e3, 1),
    "periodic": lambda: torch.randn(N) * torch.where(torch.arange(N) % 12 == 0, 1e3, 1),
    "constant": lambda: torch.ones(N),
    "mostly zero": lambda: torch.randn(N) * (torch.rand(N) < 0.0015),
}


@pytest.mark.parametrize("kind", GRADIENTS)
def test_k_entries_go_each_step_as_large_as_exact_top_ks_and_nothing_is_lost(kind):
    gradients = [GRADIENTS[kind]() for _ in range(20)]
    (sent, feedback), (exact, _) = run(gradients, K), run(gradients, K, "exact")
    assert [int(one.count_nonzero()) for one in sent] == [K] * 20
    assert sum(one.abs().sum() for one in sent) >= 0.99 * sum(one.abs().sum() for one in exact)
    total = sum(gradient.double() for gradient in gradients)
    assert (sum(sent) + feedback.residual - total).abs().max() <= 1e-5 * total.abs().max()


def test_zeros_send_nothing():
    sent, _ = run([torch.zeros(N)] * 10 + [torch.randn(N)], K)
    assert [int(one.count_nonzero()) for one in sent] == [0] * 10 + [K]


@pytest.mark.parametrize("method", ["threshold", "exact"])
def test_of_equal_magnitudes_the_earliest_go(method):
    gradient = torch.rand(N)
    tied, larger = torch.randperm(N)[: K + K // 2].split(K)
    gradient[tied], gradient[larger] = torch.randn(K).sign() * 2, 3
    (sent,), _ = run([gradient], K, method)
    assert sent.nonzero().view(-1).tolist() == sorted([*larger.tolist(), *sorted(tied.tolist())[: K // 2]])


def test_a_late_outlier_is_not_starved_by_ties():
    gradient = torch.ones(N)
    gradient[-1] = 2
    assert all(sent[-1] == 2 for sent in run([gradient], K)[0])


@pytest.mark.parametrize("method", METHODS)
@given(s.integers(1, 300), s.floats(0, 1))
def test_any_size_and_density(method, length, density):
    k, gradient = max(1, round(length * density)), torch.randperm(length) + 1.0
    (sent,), feedback = run([gradient], k, method)
    assert sent.count_nonzero() == k and torch.equal(sent + feedback.residual, gradient)
    assert method == "random" or sent[sent != 0].min() == length - k + 1


def test_random_k_reaches_every_entry():
    assert sum(run([torch.ones(25)] * 60, 7, "random")[0]).all()
