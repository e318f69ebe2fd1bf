"""PyTorch's own operator samples (OpInfo), with a SparseTensor in each argument position.

    python -m tests.opinfo [--samples N] [--part I N] [operator ...]

Each sample runs out of place, in place and backward, beside the same call on dense tensors. It fails on a
wrong answer, on an error that names no way out, or if more than 0.5% of the calls raise. Importing
PyTorch's samples changes global settings, so this has a process of its own.
"""

import argparse
import collections
import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from tqdm import tqdm

import sparsetensor as st
from tests.reference import DEVICE

MOST_REFUSED = 0.005
WAYS_OUT = ("to_dense()", "densify")
# Their results are whatever the memory held.
UNINITIALISED = ("empty", "new_empty")


class Undefined(Exception):
    """Dense PyTorch refuses the call, so it has no right answer."""


def is_packable(leaf):
    return type(leaf) is torch.Tensor and leaf.is_floating_point() and leaf.layout == torch.strided


def arguments(sample, position, mask, sparse, as_parameter):
    """Fresh leaves of the sample, with the one at `position` masked, and packed if `sparse`."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor):
            continue
        new = leaf.detach().clone()
        if index == position:
            new = st.SparseTensor.from_dense(new, mask) if sparse else new.masked_fill_(~mask, 0)
        leaves[index] = torch.nn.Parameter(new) if as_parameter and leaf.requires_grad else new
    return leaves, tree_unflatten(leaves, structure)


def call(function, first, args, kwargs):
    torch.manual_seed(0)
    return function(first, *args, **kwargs)


def forward(function, sample, position, mask, sparse):
    """The results, and the arguments afterwards."""
    leaves, parts = arguments(sample, position, mask, sparse, as_parameter=False)
    return [*tree_leaves(call(function, *parts)), *leaves]


def backward(function, sample, position, mask, sparse):
    """Every argument's gradient. That of the masked one must be masked and packed."""
    leaves, parts = arguments(sample, position, mask, sparse, as_parameter=True)
    outputs = tree_leaves(sample.output_process_fn_grad(call(function, *parts)))
    outputs = [out.to_dense() for out in outputs if isinstance(out, torch.Tensor) and out.requires_grad]
    torch.manual_seed(1)
    weights = [torch.randn(out.shape, dtype=out.dtype, device=out.device) for out in outputs]
    torch.autograd.backward(outputs, weights)
    grads = [leaf.grad if isinstance(leaf, torch.Tensor) else None for leaf in leaves]
    if grads[position] is not None and sparse:
        assert torch.equal(grads[position].mask(), mask), "the gradient is not packed like its parameter"
    elif grads[position] is not None:
        grads[position] = torch.where(mask, grads[position].to_dense(), 0)
    return grads


def assert_same(actual, expected, values):
    assert len(actual) == len(expected), "another number of results"
    for ours, theirs in zip(actual, expected):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs), f"{ours} is not {theirs}"
        elif not values:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        else:
            # Sums may run in another order. The samples are float64, and some ops cast them down.
            eps = torch.finfo(theirs.dtype).eps if theirs.is_floating_point() or theirs.is_complex() else 0
            tolerance = max(1e-10, 4 * eps) if eps else 0
            ours, theirs = ours.to_dense(), theirs.to_dense()
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(run, function, sample, position, values):
    """The refusal, if the call raises. Half the entries are pruned, or none if dense PyTorch refuses that."""
    leaf = tree_leaves((sample.input, sample.args, sample.kwargs))[position]
    scores = torch.rand(leaf.shape, generator=torch.Generator().manual_seed(position)).to(leaf.device)
    for mask in (scores < 0.5, (scores < 0.5) | (leaf != 0)):
        try:
            expected = run(function, sample, position, mask, sparse=False)
        except Exception:
            continue
        try:
            actual = run(function, sample, position, mask, sparse=True)
        except Exception as error:
            if any(way in str(error) for way in WAYS_OUT):
                return str(error)
            raise
        return assert_same(actual, expected, values)
    raise Undefined


def calls_of(op, limit):
    dtype = next((d for d in (torch.float64, torch.float32) if op.supports_dtype(d, DEVICE.type)), None)
    if dtype is None:
        return
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(DEVICE.type)
    torch.manual_seed(0)
    samples = op.sample_inputs(DEVICE, dtype, requires_grad=differentiable)
    samples = list(itertools.islice(samples, 5 * limit or None))
    for sample in samples[:: max(1, len(samples) // limit)][:limit] if limit else samples:
        for position, leaf in enumerate(tree_leaves((sample.input, sample.args, sample.kwargs))):
            if not is_packable(leaf):
                continue
            yield "out of place", forward, op.op, sample, position
            if op.inplace_variant is not None:
                yield "in place", forward, op.inplace_variant, sample, position
            if leaf.requires_grad:
                yield "backward", backward, op.op, sample, position


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("operators", nargs="*", help="default: all")
    parser.add_argument("--samples", type=int, default=0, help="at most this many of each operator's")
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("I", "N"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # On more, max_unpool's dense kernel races where indices repeat.
    chosen = [op for op in op_db if not options.operators or op.name in options.operators]
    counts, refused, wrong, covered = collections.Counter(), collections.defaultdict(list), [], set()
    undefined = 0
    for op in tqdm(list(itertools.islice(chosen, options.part[0], None, options.part[1])), disable=None):
        name = f"{op.name}.{op.variant_test_name}".rstrip(".")
        for kind, run, function, sample, position in calls_of(op, options.samples):
            try:
                refusal = check(run, function, sample, position, not op.name.startswith(UNINITIALISED))
            except Undefined:
                undefined += 1
                continue
            except Exception as error:
                refusal = None
                wrong.append(f"{name}, {kind}, argument {position}: {type(error).__name__}: {error}"[:300])
            counts[kind] += 1
            covered.add(name)
            if refusal is not None:
                refused[name, kind].append(refusal)
    calls, refusals = counts.total(), sum(map(len, refused.values()))
    for (name, kind), messages in refused.items():
        print(f"refused: {name}, {kind}, {len(messages)} calls: {messages[0]}")
    for line in wrong:
        print("WRONG:", " ".join(line.split()))
    print(f"torch {torch.__version__}: {len(covered)} operators, {calls:,} calls {dict(counts)}")
    print(f"{len(wrong)} wrong, {refusals} refused ({refusals / max(calls, 1):.3%})")
    print(f"not counted: {undefined:,} calls that dense PyTorch refuses too")
    return 0 if calls and not wrong and refusals <= MOST_REFUSED * calls else 1


if __name__ == "__main__":
    sys.exit(main())
