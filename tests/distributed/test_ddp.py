"""DDP on real ranks, with the hook and without, against one process on the joined batch."""

import contextlib
import itertools
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import sparsetensor as st
from examples.byte_gpt import GPT
from sparsetensor.distributed import PackedState, packed_allreduce_hook
from tests import architectures
from tests.processes import run_ranks, tcp_bytes_received
from tests.reference import (
    BACKENDS,
    DEVICE,
    Reference,
    adamw,
    assert_equal,
    assert_matches,
    random_mask,
    sgd,
    step,
    twins,
)


def wrapped(model, hook=True, **options):
    ddp, state = DDP(model, **options), PackedState(options.get("process_group"))
    if hook:
        ddp.register_comm_hook(state, packed_allreduce_hook)
    return ddp, state


def train_on_shards(ddp, reference, make_inputs, steps=3, ulps=256):
    rank, world = dist.get_rank(ddp.process_group), dist.get_world_size(ddp.process_group)
    ours, theirs = adamw(ddp.parameters()), reference.optimizer(adamw)
    for _ in range(steps):
        shards = [make_inputs() for _ in range(world)]
        step(ddp, ours, shards[rank])
        step(reference.model, theirs, torch.cat(shards))
        assert_matches(ddp.module, reference, ulps)


def _matches(rank, hook):
    variants = [{}, {"bucket_cap_mb": 1e-4}, {"gradient_as_bucket_view": True}, {"static_graph": True}]
    for name, options in itertools.product(["linear", "conv", "attention", "tied"], variants):
        model, make_inputs = architectures.build(name)
        model, reference = twins(model.to(memory_format=torch.channels_last))
        train_on_shards(wrapped(model, hook, **options)[0], reference, make_inputs)


@pytest.mark.parametrize(("hook", "world"), [(True, 2), (True, 3), (False, 2)])
def test_ranks_match_one_process(hook, world):
    run_ranks(_matches, hook, world=world)


def _every_backend(rank):
    for (backend, device), dtype in itertools.product(BACKENDS, [torch.float32, torch.bfloat16]):
        model, make_inputs = architectures.build("linear", dtype=dtype, device=device)
        with st.backend(backend):
            model, reference = twins(model)
            train_on_shards(wrapped(model)[0], reference, make_inputs, ulps=8 if dtype.itemsize == 2 else 256)


def test_every_backend_packs_buckets():
    run_ranks(_every_backend)


class Reversed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6, bias=False) for _ in range(4))

    def forward(self, x):
        for layer in reversed(self.layers):
            x = x + layer(x).tanh()
        return x


def _odd_layers(rank):
    for hook in (True, False):
        model = Reversed().to(DEVICE, torch.float64)
        model.layers[3].requires_grad_(False)
        mask = random_mask(model) | {
            "layers.0.weight": torch.zeros(6, 6),
            "layers.1.weight": torch.ones(6, 6),
        }
        model, reference = twins(model, mask)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(1 + rank)  # DDP must bring back rank 0's values.
        ddp, _ = wrapped(model, hook, bucket_cap_mb=1e-5)
        train_on_shards(ddp.to(DEVICE), reference, lambda: torch.randn(3, 6, dtype=torch.float64).to(DEVICE))


def test_empty_full_and_frozen_layers_out_of_order_from_different_starts():
    run_ranks(_odd_layers)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))

    def forward(self, x, branch):
        return self.branches[branch](x).square().sum()


def _unused(rank):
    """Branch 0 runs under no_sync, each rank has a branch to itself, and no one uses branch 3."""
    for hook, view in itertools.product((True, False), repeat=2):
        model, reference = twins(Branches().to(DEVICE, torch.float64))
        ddp, _ = wrapped(model, hook, find_unused_parameters=True, gradient_as_bucket_view=view)
        for _ in range(2):
            inputs = torch.randn(2, 3, 6, dtype=torch.float64).to(DEVICE)
            with ddp.no_sync():
                ddp(inputs[rank], 0).backward()
            ddp(inputs[rank], 1 + rank).backward()
            for other in range(2):
                (
                    (reference.model(inputs[other], 0) + reference.model(inputs[other], 1 + other)) / 2
                ).backward()
            assert_matches(model, reference)
            assert model.branches[3].weight.grad is None


def test_no_sync_and_unused_parameters():
    run_ranks(_unused)


def _uneven(rank):
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    batches = [make_inputs() * (rank + 1) for _ in range(5)][: 3 + 2 * rank]
    for ddp, optimizer in [
        (wrapped(model)[0], sgd(model.parameters())),
        (DDP(reference.model), reference.optimizer(sgd)),
    ]:
        with ddp.join():
            for batch in batches:
                step(ddp, optimizer, batch)
    assert_matches(model, reference)


def test_join_is_as_in_stock_ddp():
    run_ranks(_uneven)


def _subgroup_and_new_mask(rank):
    group = dist.new_group([1, 2])
    if rank > 0:
        model, make_inputs = architectures.build("linear")
        model, reference = twins(model)
        ddp, _ = wrapped(model, process_group=group)
        train_on_shards(ddp, reference, make_inputs)
        mask = random_mask(model)
        st.sparsify(model, mask)
        train_on_shards(ddp, Reference(st.densify(pickle.loads(pickle.dumps(model))), mask), make_inputs)


def test_a_subgroup_and_a_mask_that_changes():
    run_ranks(_subgroup_and_new_mask, world=3)


def _different_masks(rank):
    eye = torch.eye(3, 7)
    for masks in [(eye, eye.flip(1)), (eye, eye + eye.flip(1)), (None, eye)]:
        model, make_inputs = architectures.build("linear")
        st.sparsify(
            model, {"0.weight": torch.eye(7, 6)} | ({} if masks[rank] is None else {"2.weight": masks[rank]})
        )
        loses_values = rank == 1 and not (masks[0] is eye and masks[1].sum() == 6)
        warns = pytest.warns(st.SparsityWarning, match=r"'2\.weight' has a different mask on this rank")
        with warns if loses_values else contextlib.nullcontext():
            ddp, _ = wrapped(model)
        with pytest.raises(st.MaskError, match=r"parameter '2\.weight' has a different mask on rank 1"):
            ddp(make_inputs()).sum().backward()


def test_different_masks_raise_on_every_rank():
    run_ranks(_different_masks)


def _traffic(rank):
    received = {}
    for sparse in (False, True):
        model = GPT(blocks=1, width=256, heads=4, context=16)
        if sparse:
            st.sparsify(model, random_mask(model, 0.1))
        ddp, state = wrapped(model, hook=sparse)
        for measured in (False, False, True):
            dist.barrier()
            before, counted = tcp_bytes_received(), state.bytes_sent
            dist.barrier()
            ddp(torch.randint(256, (2, 17))).backward()
            if measured:
                received[sparse] = tcp_bytes_received() - before
    summary = st.summary(model)
    assert state.bytes_sent - counted == 4 * summary.nnz and state.bytes_dense == 3 * 4 * summary.numel
    assert 4 * summary.nnz <= received[True] <= 1.02 * 4 * summary.nnz
    assert received[True] <= 0.11 * received[False]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's socket counters")
def test_the_link_carries_only_kept_values():
    run_ranks(_traffic)


def _compiled(rank):
    for inside in (False, True):
        model = nn.Sequential(*(nn.Linear(400, 400) for _ in range(3))).to(DEVICE, torch.float64)
        model, reference = twins(model)
        ddp, _ = wrapped(model, bucket_cap_mb=1)  # The compiler splits its graph at each bucket.
        (model if inside else ddp).compile(backend="aot_eager")
        train_on_shards(ddp, reference, lambda: torch.randn(3, 400, dtype=torch.float64).to(DEVICE))


def test_with_torch_compile():
    run_ranks(_compiled)


def _by_hand(rank):
    mask = torch.eye(4, device=DEVICE)
    parameter = nn.Parameter(st.SparseTensor.from_dense(torch.full_like(mask, rank + 1), mask))
    dist.all_reduce(parameter.data)
    assert_equal(parameter, 3 * mask)
    parameter.grad = parameter.detach() * (rank + 1)
    dist.broadcast(parameter.grad, 1, async_op=True).wait()
    assert_equal(parameter.grad, 6 * mask)
    with pytest.raises(RuntimeError, match="receive into a dense one"):
        dist.irecv(parameter.data, 1 - rank)


def test_collectives_called_by_hand():
    run_ranks(_by_hand)


def test_the_state_pickles_with_a_version():
    state = PackedState(process_group=sys.stdout)
    state.bytes_sent, state.bytes_dense = 5, 50
    assert state.__getstate__() == {"version": 1, "bytes_sent": 5, "bytes_dense": 50}
    loaded = pickle.loads(pickle.dumps(state))
    assert (loaded.bytes_sent, loaded.bytes_dense, loaded.process_group) == (5, 50, None)
    with pytest.raises(ValueError, match="upgrade"):
        loaded.__setstate__({"version": 2})
