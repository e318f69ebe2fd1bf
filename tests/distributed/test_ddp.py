"""DDP on real ranks, with packed buckets, the plain hook and neither, against one process."""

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
from sparsetensor.distributed import PackedState, TopKState, packed_allreduce_hook, topk_hook
from tests import architectures
from tests.processes import run_ranks, tcp_bytes_received
from tests.reference import (
    BACKENDS,
    DEVICE,
    Reference,
    adamw,
    assert_equal,
    assert_matches,
    masks_of,
    random_mask,
    sgd,
    step,
    twins,
)

WAYS = ["buckets", "hook", "stock"]


def wrapped(model, way="buckets", state=None, **options):
    """Return the model under DDP, and the hook's state.

    `way` is "buckets" for `register_comm_hook` on the wrapper, "late" for that on the bare model, "hook" for
    the plain hook, or "stock" for none.
    """
    ddp, state = DDP(model, **options), state or PackedState(options.get("process_group"))
    if way == "hook":
        ddp.register_comm_hook(state, topk_hook if isinstance(state, TopKState) else packed_allreduce_hook)
    elif way == "buckets":
        st.distributed.register_comm_hook(ddp, state)
    elif way == "late":
        st.distributed.register_comm_hook(model, state)
    return ddp, state


def train_on_shards(ddp, reference, make_inputs, steps=3, ulps=256):
    """Train each rank on its shard and the reference on the whole batch, and compare after each step."""
    rank, world = dist.get_rank(ddp.process_group), dist.get_world_size(ddp.process_group)
    ours, theirs = adamw(ddp.parameters()), reference.optimizer(adamw)
    for _ in range(steps):
        shards = [make_inputs() for _ in range(world)]
        step(ddp, ours, shards[rank])
        step(reference.model, theirs, torch.cat(shards))
        assert_matches(ddp.module, reference, ulps)


def _matches(rank, way):
    variants = [{}, {"bucket_cap_mb": 1e-4}, {"gradient_as_bucket_view": True}, {"static_graph": True}]
    variants.append({"find_unused_parameters": True, "gradient_as_bucket_view": True})
    for name, options in itertools.product(["linear", "conv", "attention", "tied"], variants):
        model, make_inputs = architectures.build(name)
        model, reference = twins(model.to(memory_format=torch.channels_last))
        train_on_shards(wrapped(model, way, **options)[0], reference, make_inputs)


@pytest.mark.equivalence
@pytest.mark.parametrize(
    ("way", "world"), [("buckets", 2), ("late", 3), ("buckets", 4), ("hook", 2), ("hook", 3), ("stock", 2)]
)
def test_ranks_match_one_process(way, world):
    run_ranks(_matches, way, world=world)


def _every_backend(rank):
    for (backend, device), dtype in itertools.product(BACKENDS, [torch.float32, torch.bfloat16]):
        model, make_inputs = architectures.build("linear", dtype=dtype, device=device)
        with st.backend(backend):
            model, reference = twins(model)
            train_on_shards(
                wrapped(model, "hook")[0], reference, make_inputs, ulps=8 if dtype.itemsize == 2 else 256
            )


@pytest.mark.equivalence
def test_every_backend_packs_buckets():
    run_ranks(_every_backend)


class Reversed(nn.Module):
    """Its layers run in the opposite of their order, so DDP regroups its buckets after the first step."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6, bias=False) for _ in range(4))

    def forward(self, x):
        for layer in reversed(self.layers):
            x = x + layer(x).tanh()
        return x


def _odd_layers(rank):
    for way in WAYS:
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
        ddp, _ = wrapped(model, way, bucket_cap_mb=1e-5)
        train_on_shards(ddp.to(DEVICE), reference, lambda: torch.randn(3, 6, dtype=torch.float64).to(DEVICE))


@pytest.mark.equivalence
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
    for way, view in itertools.product([*WAYS, "late"], (True, False)):
        model, reference = twins(Branches().to(DEVICE, torch.float64))
        ddp, _ = wrapped(model, way, find_unused_parameters=True, gradient_as_bucket_view=view)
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


def _uneven(rank, way):
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    batches = [make_inputs() * (rank + 1) for _ in range(5)][: 3 + 2 * rank]
    for ddp, optimizer in [
        (wrapped(model, way)[0], sgd(model.parameters())),
        (DDP(reference.model), reference.optimizer(sgd)),
    ]:
        with ddp.join():
            for batch in batches:
                step(ddp, optimizer, batch)
    assert_matches(model, reference)


@pytest.mark.equivalence
@pytest.mark.parametrize("way", ["buckets", "hook"])
def test_join_is_as_in_stock_ddp(way):
    run_ranks(_uneven, way)


def _subgroup_and_new_mask(rank):
    group = dist.new_group([1, 2])
    variants = [("hook", {}), ("buckets", {}), ("late", {"static_graph": True})]
    variants.append(("buckets", {"find_unused_parameters": True, "gradient_as_bucket_view": True}))
    for way, options in variants if rank > 0 else []:
        model, make_inputs = architectures.build("linear")
        model, reference = twins(model)
        ddp, _ = wrapped(model, way, process_group=group, **options)
        train_on_shards(ddp, reference, make_inputs)
        mask = random_mask(model)
        st.sparsify(model, mask)
        train_on_shards(ddp, Reference(st.densify(pickle.loads(pickle.dumps(model))), mask), make_inputs)


@pytest.mark.equivalence
def test_a_subgroup_and_a_mask_that_changes():
    run_ranks(_subgroup_and_new_mask, world=3)


def _different_masks(rank):
    eye = torch.eye(3, 7)
    for way, masks in itertools.product(
        ["hook", "late"], [(eye, eye.flip(1)), (eye, eye + eye.flip(1)), (None, eye)]
    ):
        model, make_inputs = architectures.build("linear")
        st.sparsify(
            model, {"0.weight": torch.eye(7, 6)} | ({} if masks[rank] is None else {"2.weight": masks[rank]})
        )
        if not (masks[0] is eye and masks[1].sum() == 6):  # Rank 0's weights do not fit rank 1's mask.
            refusal = pytest.raises(st.MaskError, match=r"'2\.weight' has a different mask on this rank")
            with refusal if rank == 1 else contextlib.nullcontext():
                DDP(model)
            continue
        ddp, _ = wrapped(model, way)
        with pytest.raises(st.MaskError, match=r"parameter '2\.weight' has a different mask on rank 1"):
            ddp(make_inputs()).sum().backward()


def test_different_masks_raise_on_every_rank():
    run_ranks(_different_masks)


def _traffic(rank, way, wire_dtype):
    received = {}
    for sparse in (False, True):
        model = GPT(blocks=1, width=256, heads=4, context=16)
        if sparse:
            st.sparsify(model, random_mask(model, 0.1))
        ddp, state = wrapped(model, way if sparse else "stock", PackedState(wire_dtype=wire_dtype))
        for measured in (False, False, True):
            dist.barrier()
            before, counted = tcp_bytes_received(), state.bytes_sent
            dist.barrier()
            ddp(torch.randint(256, (2, 17))).backward()
            if measured:
                received[sparse] = tcp_bytes_received() - before
    summary = st.summary(model)
    # A packed bucket also holds one zero for each packed parameter.
    size = 2 if wire_dtype else 4
    expected = size * (summary.nnz + (way == "buckets") * len(masks_of(model)))
    assert state.bytes_sent - counted == expected and state.bytes_dense == 3 * 4 * summary.numel
    assert expected <= received[True] <= 1.02 * expected
    assert received[True] <= 0.11 * size / 4 * received[False]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's socket counters")
@pytest.mark.parametrize(
    ("way", "wire_dtype"), [("hook", None), ("buckets", None), ("buckets", torch.bfloat16)]
)
def test_the_link_carries_only_kept_values(way, wire_dtype):
    run_ranks(_traffic, way, wire_dtype)


def _compiled(rank):
    for way, inside in [("hook", False), ("buckets", False), ("buckets", True), ("late", True)]:
        model = nn.Sequential(*(nn.Linear(400, 400) for _ in range(3))).to(DEVICE, torch.float64)
        model, reference = twins(model)
        ddp, _ = wrapped(model, way, bucket_cap_mb=1)  # The compiler splits its graph at each bucket.
        (model if inside else ddp).compile(backend="aot_eager")
        train_on_shards(ddp, reference, lambda: torch.randn(3, 400, dtype=torch.float64).to(DEVICE))


@pytest.mark.equivalence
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
    state = PackedState(process_group=sys.stdout, wire_dtype=torch.float16)
    state.bytes_sent, state.bytes_dense = 5, 50
    assert state.__getstate__() == {
        "version": 1,
        "bytes_sent": 5,
        "bytes_dense": 50,
        "wire_dtype": torch.float16,
    }
    loaded = pickle.loads(pickle.dumps(state))
    assert (loaded.bytes_sent, loaded.bytes_dense, loaded.process_group) == (5, 50, None)
    with pytest.raises(ValueError, match="upgrade"):
        loaded.__setstate__({"version": 2})
