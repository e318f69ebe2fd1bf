"""Random chains of views, reads and writes, on a SparseTensor and on its dense twin."""

import copy
import math
import pickle
import warnings

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as s

import sparsetensor as st
from tests.reference import BACKENDS, DTYPES, assert_close, assert_equal, pair

shapes = (
    s.sampled_from([(3, 3), (4, 2, 4)])
    | s.lists(s.integers(1, 5), max_size=4)
    | s.lists(s.integers(0, 3), max_size=5)
)
# Up to four kept entries are stored as indices, and more as a bitmask.
densities = s.sampled_from([0, 0.1, 0.5, 0.9, 1])
seeds = s.integers(0, 2**31)


def ramp(t):
    return (torch.arange(t.numel(), device=t.device) % 7 - 3).to(t.dtype).view(t.shape)


VIEWS = {
    "transpose": lambda t: t.transpose(0, -1),
    "movedim": lambda t: t.movedim(0, -1),
    "select": lambda t: t[-1],
    "slice": lambda t: t[1:],
    "step": lambda t: t[..., ::2],
    "unsqueeze": lambda t: t.unsqueeze(-1),
    "squeeze": lambda t: t.squeeze(),
    "flat view": lambda t: t.view(-1),
    "diagonal": lambda t: t.diagonal(),
    "chunk": lambda t: t.chunk(2, -1)[-1],
    "unbind": lambda t: t.unbind()[0],
    "detach": lambda t: t.detach(),
    "data": lambda t: t.data,
    "t_": lambda t: t.detach().transpose_(0, -1),
    "unsqueeze_": lambda t: t.detach().unsqueeze_(0),
}
# These give the same bits however the entries are laid out, so chains of them compare exactly.
COPIES = {
    "clone": lambda t: t.clone(),
    "contiguous": lambda t: t.clone(memory_format=torch.contiguous_format),
    "channels_last": lambda t: t.clone(memory_format=torch.channels_last),
    "reshape": lambda t: t.reshape(-1).clone(),
    "expand": lambda t: t.expand(2, *t.shape).contiguous().clone(),
    "unfold": lambda t: t.unfold(0, 2, 1).contiguous().clone(),
    "float": lambda t: t.to(torch.float32, copy=True),
    "bfloat16": lambda t: t.to(torch.bfloat16, copy=True),
    "deepcopy": copy.deepcopy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "add one": lambda t: t + 1,
    "rsub": lambda t: 2 - t,
    "square": lambda t: t * t,
    "self ratio": lambda t: t / t,
    "relu": lambda t: t.relu(),
    "with transpose": lambda t: t + t.transpose(0, -1),
    "with dense": lambda t: t * ramp(t),
    "with scalar tensor": lambda t: t * torch.tensor(1.5, dtype=torch.float64),
    "where": lambda t: torch.where(t > 0, t, 3),
    "full_like": lambda t: torch.full_like(t, 2.5),
    "foreach": lambda t: torch._foreach_add([t, t * 2, ramp(t)], [t, ramp(t), t])[0],
    "cat": lambda t: torch.cat([t, t]),
    "flip": lambda t: t.flip(0),
}
WRITES = {
    "add_": lambda t: t.add_(1),
    "mul_": lambda t: t.mul_(-2),
    "abs_": lambda t: t.abs_(),
    "zero_": lambda t: t.zero_(),
    "fill_": lambda t: t.fill_(4),
    "clamp_": lambda t: t.clamp_(0.25, 1),
    "add_ self": lambda t: t.add_(t),
    "add_ shifted": lambda t: t.add_(t + 1),
    "add_ transposed": lambda t: t.add_(t.transpose(0, -1).clone()),
    "add_ dense": lambda t: t.add_(ramp(t)),
    "copy_ dense": lambda t: t.copy_(ramp(t)),
    "copy_ packed": lambda t: t.copy_(t * 2 + 1),
    "copy_ transposed": lambda t: t.copy_(t.transpose(0, -1) + 1),
    "copy_ broadcast": lambda t: t.copy_(torch.tensor(5)),
    "out": lambda t: torch.add(t, 2, out=t),
    "masked_fill_": lambda t: t.masked_fill_(t < 0, 7),
    "setitem": lambda t: t.__setitem__(0, 9),
    "foreach_add_": lambda t: torch._foreach_add_([t, ramp(t)], 0.5),
    "foreach_add_ shifted": lambda t: torch._foreach_add_([t, ramp(t)], [t + 1, ramp(t)]),
    "foreach_add_ transposed": lambda t: torch._foreach_add_([t], [t.transpose(0, -1).clone()]),
    "foreach_mul_ dense": lambda t: torch._foreach_mul_([t], [ramp(t)]),
    "foreach_copy_": lambda t: torch._foreach_copy_([t], [t - 3]),
    "bits": lambda t: t.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[t.itemsize]).bitwise_and_(-256),
}
OPS = VIEWS | COPIES | WRITES
REDUCTIONS = [
    lambda t: t.abs().sum(),
    lambda t: t.max(),
    lambda t: t.min(),
    lambda t: t.all(),
    lambda t: t.abs().sum(0),
    lambda t: torch._foreach_norm([t], 3)[0],
    lambda t: torch.linalg.vector_norm(t, dim=-1),
    lambda t: torch.linalg.vector_norm(t, keepdim=True),
    *(lambda t, p=p: torch.linalg.vector_norm(t, p) for p in (0, 1, 2, math.inf, -math.inf)),
    lambda t: t.exp(),
]


def apply(op, ours, theirs):
    """Both results, or None if dense PyTorch refuses the op on this shape."""
    try:
        expected = op(theirs)
    except (RuntimeError, IndexError):
        return None
    return op(ours), expected


def chains(names):
    return s.lists(s.tuples(s.sampled_from(sorted(names)), s.integers(0, 3)), min_size=1, max_size=8)


def run_chain(chain, ours, theirs, after_write=lambda: None):
    """Each op takes one of the latest tensors. All are compared after every op, so aliasing is too."""
    alive = [(ours, theirs)]
    for name, back in chain:
        results = apply(OPS[name], *alive[-1 - back % len(alive)])
        if name in WRITES:
            after_write()
        elif results is not None:
            alive.append(results)
            assert results[0].is_contiguous() == results[1].is_contiguous()
        for actual, expected in alive:
            assert_equal(actual, expected)
    return alive


@settings(max_examples=settings().max_examples * 8)
@given(shapes, densities, s.sampled_from(DTYPES), s.sampled_from(BACKENDS[:2]), chains(OPS), seeds)
@example((3, 3), 0.5, torch.float64, BACKENDS[0], [("t_", 0), ("add_ transposed", 0), ("contiguous", 0)], 0)
def test_any_tensor_is_exact_under_reads_and_writes(shape, density, dtype, backend, chain, seed):
    torch.manual_seed(seed)
    with st.backend(backend[0]):
        ours, theirs = run_chain(chain, *pair(shape, density, dtype, backend[1]))[-1]
        for reduction in REDUCTIONS:
            if results := apply(reduction, ours, theirs):
                assert_close(*results, ulps=8)
        if isinstance(ours, st.SparseTensor):
            rebuilt = ours.background().repeat(ours.numel())
            rebuilt[ours.indices()] = ours.values()
            assert_equal(rebuilt.view(ours.shape), theirs)
            assert ours.indices().tolist() == ours.mask().flatten().nonzero().flatten().tolist()
            assert ours.nnz == len(ours.values())


@settings(max_examples=settings().max_examples * 4)
@given(shapes, densities, s.sampled_from(DTYPES), s.booleans(), chains(VIEWS | WRITES), seeds)
def test_a_parameter_and_its_gradient_keep_their_mask_under_any_write(
    shape, density, dtype, grad, chain, seed
):
    torch.manual_seed(seed)
    ours, theirs = pair(shape, density, dtype)
    parameter = torch.nn.Parameter(ours)
    parameter.grad = ours.clone()
    mask, pattern = ours.mask(), ours._packed.pattern
    target = parameter.grad if grad else parameter

    def mask_the_twin():
        lost = bool(theirs[~mask].any())
        assert len(caught) == lost  # One warning, exactly when something was dropped.
        caught.clear()
        theirs.masked_fill_(~mask, 0)

    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", st.SparsityWarning)
        run_chain(chain, target, theirs, mask_the_twin)
    assert target._packed.pattern is pattern


NO_GRADIENT = {"detach", "data", "t_", "unsqueeze_", "deepcopy", "pickle", "full_like", "bfloat16", "float"}


@settings(max_examples=settings().max_examples * 3)
@given(shapes, densities, chains((VIEWS | COPIES).keys() - NO_GRADIENT), seeds)
def test_gradients_through_any_chain_are_masked_and_packed(shape, density, chain, seed):
    torch.manual_seed(seed)
    ours, theirs = pair(shape, density)
    ours, theirs = torch.nn.Parameter(ours), torch.nn.Parameter(theirs)
    for output in run_chain(chain, ours, theirs)[-1]:
        (output * ramp(output)).sum().backward()
    assert ours.grad._packed.pattern is ours._packed.pattern
    assert_close(ours.grad, torch.where(ours.mask(), theirs.grad, 0))
