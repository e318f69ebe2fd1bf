"""After any sequence of changes, a subscriber equals its publisher bit for bit."""

import tempfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as s
from torch import nn

import sparsetensor as st
from sparsetensor.backends.interface import bits
from sparsetensor.deltas import patches
from tests.deltas.models import build, snapshot
from tests.reference import DTYPES

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
SPECIALS = [float("nan"), -float("nan"), 0.0, -0.0, float("inf"), -float("inf")]


def new_bits(tensor, kind):
    """Return a changed copy of a dense tensor: any bit patterns, neighbouring ones, or special values."""
    if kind == "neighbours":
        return (bits(tensor) + torch.randint(-1, 2, tensor.shape).to(bits(tensor))).view(tensor.dtype)
    if kind == "specials":
        return torch.tensor(SPECIALS)[torch.randint(len(SPECIALS), tensor.shape)].to(tensor)
    return torch.randint(-(2**63), 2**63 - 1, tensor.shape).to(bits(tensor)).view(tensor.dtype)


@torch.no_grad()
def change(model, kind, fraction):
    if kind == "new mask":
        st.densify(model)
        for weight in (model["embed"].weight, model["other"].weight):
            weight.normal_()
        masks = {"embed.weight": torch.rand(30, 8) >= fraction, "other.weight": torch.rand(12, 20) >= 0.5}
        st.sparsify(model, masks)
    elif kind == "densify":
        st.densify(model)
    else:
        model.flags ^= torch.rand(9, device=model.flags.device) < fraction
        model["norm"].num_batches_tracked += 1
        for tensor in (*model.parameters(), model["norm"].running_mean):
            chosen, dense = (
                torch.rand(tensor.shape, device=tensor.device) < fraction,
                tensor.detach().to_dense(),
            )
            chosen &= tensor.mask() if isinstance(tensor, st.SparseTensor) else True
            tensor.copy_(torch.where(chosen, bits(new_bits(dense, kind)), bits(dense)).view(dense.dtype))


@pytest.mark.filterwarnings("ignore::sparsetensor.SparsityWarning")
@given(
    s.sampled_from(DTYPES),
    s.sampled_from([None, *DTYPES]),
    s.lists(
        s.tuples(
            s.sampled_from(["any", "neighbours", "specials", "new mask", "densify"]),
            s.sampled_from([0, 0.01, 0.3, 0.5, 0.98, 1]),
            s.sampled_from(["follow", "lag", "restart the publisher", "restart the worker"]),
        ),
        max_size=8,
    ),
    s.integers(1, 5),
    s.integers(0, 2**31),
)
def test_any_sequence_of_changes_arrives_bit_for_bit(trained, published, steps, full_every, seed):
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        trainer, worker = build(trained), build(published or trained)
        publisher = st.deltas.Publisher(trainer, folder, published, full_every=full_every)
        subscriber = st.deltas.Subscriber(worker, folder)
        for number, (kind, fraction, then) in enumerate(
            [("any", 0, "follow"), *steps, ("any", 0.1, "follow")], 1
        ):
            change(trainer, kind, fraction)
            if then == "restart the publisher":
                publisher = st.deltas.Publisher(trainer, folder, published, full_every=full_every)
            elif then == "restart the worker":
                subscriber = st.deltas.Subscriber(worker := build(published or trained), folder)
            assert publisher.publish() == number
            if then != "lag":
                assert subscriber.update() == number
                assert same_bits(
                    snapshot(worker), snapshot(trainer, published), rounded=published not in (None, trained)
                )
                assert worker["head"].weight is worker["embed"].weight


def same_bits(ours, theirs, *, rounded):
    """Compare two snapshots. torch's rounding gives a NaN other bits in a vector's tail than elsewhere."""
    if not rounded:
        return ours == theirs

    def canonical(dtype, numbers, mask):
        tensor = torch.tensor(numbers, dtype=bits(torch.empty(0, dtype=dtype)).dtype).view(dtype)
        return (
            dtype,
            bits(torch.where(tensor.isnan(), torch.ones_like(tensor), tensor)).tolist(),
            tensor.isnan().tolist(),
            mask,
        )

    return {name: canonical(*one) for name, one in ours.items()} == {
        n: canonical(*one) for n, one in theirs.items()
    }


@given(s.sampled_from([*DTYPES, *FLOAT8]), s.integers(2, 3000), s.floats(0, 0.5), s.integers(0, 2**31))
def test_a_patch_restores_any_bits(dtype, length, fraction, seed):
    torch.manual_seed(seed)
    old = new_bits(torch.empty(length, dtype=dtype), "any")
    new, chosen = old.clone(), torch.randperm(length)[: max(1, int(fraction * length))]
    bits(new)[chosen] ^= bits(new_bits(old, "any"))[chosen] | 1
    patches.apply(patches.encode(old, new, patches.changed_positions(old, new)), old)
    assert torch.equal(bits(old), bits(new))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_eight_bit_floats_are_published(dtype, tmp_path):
    trainer, worker = nn.Linear(16, 16), nn.Linear(16, 16).to(dtype)
    publisher, subscriber = (
        st.deltas.Publisher(trainer, tmp_path, dtype),
        st.deltas.Subscriber(worker, tmp_path),
    )
    for value in SPECIALS:
        trainer.weight.data[0, :3] = value
        assert publisher.publish() == subscriber.update()
        assert snapshot(worker) == snapshot(trainer, dtype)
