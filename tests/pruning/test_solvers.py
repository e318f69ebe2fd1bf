"""The solvers of one matrix, against slow and direct solutions of the same problems."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as s

from sparsetensor.pruning.blockwise import admm, owl, sparsegpt
from sparsetensor.pruning.blockwise.layer_problem import LayerProblem, by_magnitude, by_wanda
from sparsetensor.pruning.sparsities import NOfM

SOLVERS = {"admm": admm.by_admm, "sparsegpt": sparsegpt.by_sparsegpt}


def correlated_inputs(rows, inputs, dtype=torch.float64):
    mixing = torch.eye(inputs, dtype=dtype) + torch.randn(inputs, inputs, dtype=dtype) / 3
    return torch.randn(rows, inputs, dtype=dtype) @ mixing * torch.rand(inputs, dtype=dtype).add(0.2)


def best_with_some_fixed(dense, hessian, current, free):
    """Return the row that is closest to `dense` under the Hessian, and is `current` where not free."""
    row = current.clone()
    pull = hessian[free][:, ~free] @ (current - dense)[~free]
    row[free] = dense[free] - torch.linalg.solve(hessian[free][:, free], pull)
    return row


def slow_sparsegpt(weight, gram, kept, panel):
    """Fix one column after another, and solve for all later ones anew. It uses no factor and no update."""
    outputs, inputs = weight.shape
    hessian = gram + 0.01 * gram.diagonal().mean() * torch.eye(inputs, dtype=gram.dtype)
    current, mask = weight.clone(), torch.zeros_like(weight, dtype=torch.bool)
    width = kept.m if isinstance(kept, NOfM) else panel
    for column in range(inputs):
        if column % width == 0:
            span = range(column, min(column + width, inputs))
            costs = torch.stack(
                [current[:, j] ** 2 / torch.linalg.inv(hessian[j:, j:])[0, 0] for j in span], 1
            )
            if isinstance(kept, NOfM):
                mask[:, span] = costs >= costs.topk(kept.n).values[:, -1:]
            else:
                count = (kept - int(mask.sum())) * len(span) // (inputs - column)
                mask[:, span] = costs.flatten().argsort(descending=True).argsort().view_as(costs) < count
        current[:, column] *= mask[:, column]
        free = torch.arange(inputs) > column
        current = torch.stack(
            [best_with_some_fixed(weight[o], hessian, current[o], free) for o in range(outputs)]
        )
    return current, mask


@given(s.integers(1, 4), s.integers(1, 3), s.integers(2, 30), s.integers(1, 13), s.data())
def test_sparsegpt_equals_a_direct_solution(outputs, groups, rows, panel, data):
    torch.manual_seed(data.draw(s.integers(0, 2**31)))
    inputs = 4 * groups
    kept = data.draw(s.integers(0, outputs * inputs) | s.sampled_from([NOfM(2, 4), NOfM(1, 4), NOfM(1, 2)]))
    weight, x = torch.randn(outputs, inputs, dtype=torch.float64), correlated_inputs(rows, inputs)
    ours = sparsegpt.by_sparsegpt(LayerProblem(weight, x.T @ x), kept, panel)
    expected, mask = slow_sparsegpt(weight, x.T @ x, kept, panel)
    assert torch.equal(ours.mask, mask)
    torch.testing.assert_close(ours.weight, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("kept", [300, NOfM(2, 4)])
def test_admm_comes_close_to_the_best_weights_for_its_mask_and_beats_the_others(kept, monkeypatch):
    weight, x = torch.randn(24, 32, dtype=torch.float64), correlated_inputs(400, 32)
    dense_x = x + x @ torch.randn(32, 32, dtype=torch.float64) / 20

    def error(sparse, target_x):
        return (x @ sparse.T - target_x @ weight.T).square().sum()

    problem = LayerProblem(weight, x.T @ x)
    ours = admm.by_admm(problem._replace(drift=(dense_x - x).T @ x), kept)
    # The damping is the same as further tokens, each of one input, on which the dense output is wanted.
    squares = x.square().sum(0)
    unseen = admm._UNSEEN_ACTIVITY * squares.median()
    further = (unseen + admm.DAMPING * (squares + unseen)).sqrt().diag()
    inputs, targets = (
        torch.cat([x, further]),
        torch.cat([x.lerp(dense_x, admm._DRIFT_SHARE), further]) @ weight.T,
    )
    best = torch.zeros_like(weight)
    for row, keep, target in zip(best, ours.mask, targets.T):
        row[keep] = torch.linalg.lstsq(inputs[:, keep], target).solution
    least, reached = ((inputs @ sparse.T - targets).square().sum() for sparse in (best, ours.weight))
    assert least <= reached < 1.01 * least
    # The errors below are on the very inputs that were fitted, so the damping comes down toward SparseGPT's.
    monkeypatch.setattr(admm, "_UNSEEN_ACTIVITY", 0.15)
    monkeypatch.setattr(admm, "DAMPING", 0.03)
    ours = admm.by_admm(problem._replace(drift=(dense_x - x).T @ x), kept)
    solutions = admm.by_admm(problem, kept), sparsegpt.by_sparsegpt(problem, kept)
    solutions += by_wanda(problem._replace(gram=problem.gram.diagonal()), kept), by_magnitude(problem, kept)
    errors = [error(solution.weight, x) for solution in solutions]
    assert errors[0] < 0.7 * errors[1] and errors[1] < errors[3] and errors[2] < errors[3]
    assert error(ours.weight, dense_x) < 0.8 * error(solutions[0].weight, dense_x)


@pytest.mark.parametrize("inputs", ["dead", "all dead", "one token", "copies", "one huge"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_dead_inputs_and_a_singular_hessian(solver, inputs):
    weight, x = torch.randn(8, 16), torch.randn(64, 16)
    x = {
        "dead": x * (torch.arange(16) % 2),
        "all dead": 0 * x,
        "one token": x[:1],
        "copies": x[:, :2].repeat(1, 8) * 1e4,
        "one huge": x * torch.tensor([1e8] + [1] * 15),
    }[inputs]
    sparse, mask = SOLVERS[solver](LayerProblem(weight, x.T @ x), 64)
    assert mask.sum() == 64 and not sparse[~mask].any()
    assert (x @ (sparse - weight).T).norm() <= 0.15 * (x @ weight.T).norm()
    assert sparse.abs().max() < 10 * weight.abs().max()


@given(s.sampled_from(list(SOLVERS)), s.integers(0, 96), s.floats(0, 1), s.integers(0, 2**31))
def test_the_count_is_exact_and_nothing_comes_back(solver, kept, density, seed):
    torch.manual_seed(seed)
    allowed, x = torch.rand(8, 12) < density, correlated_inputs(20, 12)
    problem = LayerProblem(torch.randn(8, 12, dtype=torch.float64) * allowed, x.T @ x, allowed=allowed)
    sparse, mask = SOLVERS[solver](problem, kept, **({"panel": 5} if solver == "sparsegpt" else {}))
    assert mask.sum() == min(kept, allowed.sum()) and not (mask & ~allowed).any() and not sparse[~mask].any()


@given(s.lists(s.tuples(s.floats(0, 0.1), s.integers(1, 1000)), min_size=1, max_size=6), s.floats(0, 1))
def test_owl_keeps_the_total_and_spares_outliers(blocks, sparsity):
    shares, sizes = zip(*sorted(blocks))
    sparsities = owl.block_sparsities(shares, sizes, sparsity)
    assert sum(one * size for one, size in zip(sparsities, sizes)) == pytest.approx(sparsity * sum(sizes))
    assert sparsities == sorted(sparsities, reverse=True) and sparsities[0] - sparsities[-1] <= 0.16 + 1e-9


def test_admm_spares_the_weights_of_an_input_that_the_batches_barely_use():
    weight, x = torch.randn(64, 32), torch.randn(200, 32)
    weight[:, 0], x[:, 0] = 5, x[:, 0] / 100
    sparse, mask = admm.by_admm(LayerProblem(weight, x.T @ x), 1024)
    assert mask[:, 0].all() and (sparse[:, 0] - 5).abs().max() < 0.1
