"""Tensor parallelism on real ranks gives one process's numbers, and each rank's shard stays packed."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import PrepareModuleInput, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sparsetensor as st
from sparsetensor.distributed import ColwiseParallel, RowwiseParallel
from tests.processes import run_ranks
from tests.reference import DEVICE, adamw, assert_close, assert_equal, assert_same_state, sgd, twins

pytestmark = pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="needs a GPU a rank")


class Network(nn.Module):
    def __init__(self, vocabulary=11, width=6, hidden=10):
        super().__init__()
        self.table = nn.Embedding(vocabulary, width, padding_idx=vocabulary - 1)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = nn.init.normal_(self.table.weight)
        self.to(DEVICE, torch.float64)

    def forward(self, ids):
        x = self.table(ids)
        return self.head(x + checkpoint(lambda x: self.down(self.up(x).tanh()), x, use_reentrant=False))


def plan():
    return {
        "table": RowwiseParallel(input_layouts=Replicate()),
        "up": ColwiseParallel(),
        "down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }


def sharded_twins(mesh, **sizes):
    model, reference = twins(Network(**sizes))
    return parallelize_module(model, mesh, plan()), reference


def loss_of(model, ids):
    return F.cross_entropy(model(ids).flatten(0, 1), ids.roll(1).flatten())


def train(model, optimizer, ids, **clipping):
    optimizer.zero_grad()
    for half in ids.chunk(2, dim=1):
        loss_of(model, half).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, **clipping)
    optimizer.step()
    return whole(norm)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def batch(model):
    return torch.randint(model.table.num_embeddings, (4, 6), device=DEVICE)


def assert_shards_match(model, reference, optimizer):
    for ours, theirs in zip(model.parameters(), reference.model.parameters(), strict=True):
        assert_close(whole(ours), theirs, 256)
        assert_close(whole(ours.grad), theirs.grad, 256)
        if theirs in reference.masks:
            moments = [value for value in optimizer.state[ours].values() if value.dim()]
            own, *others = (tensor.detach().to_local() for tensor in (ours, ours.grad, *moments))
            assert moments and all(other._packed.pattern is own._packed.pattern for other in others)
            kept = torch.tensor(own.nnz, device=DEVICE)
            dist.all_reduce(kept, group=ours.device_mesh.get_group())
            assert kept == reference.masks[theirs].sum()


def even_uneven_and_empty_shards_train_alike(mesh, folder):
    def fused(parameters):
        return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, fused=True)

    def foreach(parameters):
        return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, foreach=True)

    cases = [({"vocabulary": 12, "hidden": 12}, fused), ({}, foreach), ({"vocabulary": 2, "hidden": 1}, sgd)]
    for sizes, make in cases:
        model, reference = sharded_twins(mesh, **sizes)
        assert model.head.weight is model.table.weight
        ours, theirs = make(model.parameters()), reference.optimizer(make)
        for options in ({}, {"foreach": True}, {"norm_type": 1}):
            ids = batch(model)
            assert_close(train(model, ours, ids, **options), train(reference.model, theirs, ids, **options))
            assert_shards_match(model, reference, ours)
        st.save(model, folder / "model.safetensors")
        loaded = st.load(Network(**sizes), folder / "model.safetensors")
        for actual, expected in zip(loaded.parameters(), reference.model.parameters()):
            assert_close(actual, expected, 256)
            assert expected not in reference.masks or torch.equal(actual.mask(), reference.masks[expected])
        dist.barrier()


def the_stock_arguments_and_a_penalty_on_the_weights(mesh, folder):
    layers = nn.Embedding(9, 12), nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 5), nn.Linear(5, 4)
    model, reference = twins(nn.Sequential(*layers).to(DEVICE, torch.float64))
    styles = {
        "0": ColwiseParallel(),
        "1": ColwiseParallel(input_layouts=Shard(-1), use_local_output=False),
        "3": RowwiseParallel(output_layouts=Shard(1)),
        "4": RowwiseParallel(input_layouts=Replicate()),
    }
    gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    parallelize_module(model, mesh, {"4": gather})
    parallelize_module(model, mesh, styles)
    ids = torch.randint(9, (2, 6), device=DEVICE)
    optimizers = adamw(model.parameters()), reference.optimizer(adamw)
    for one, optimizer in zip((model, reference.model), optimizers):
        (one(ids).square().sum() + whole((one[1].weight + 1).square().sum())).backward()
        optimizer.step()
    assert_shards_match(model, reference, optimizers[0])


def autocast_and_frozen_weights(mesh, folder):
    model, reference = twins(Network().float())
    for one in (model, reference.model):
        one.up.requires_grad_(False)
    parallelize_module(model, mesh, plan())
    ids = batch(model)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert model(ids).dtype == torch.bfloat16
        assert_close(model(ids), reference.model(ids), 4)
        losses = [loss_of(one, ids) for one in (model, reference.model)]
    sum(losses).backward()
    assert model.up.weight.grad is None
    assert_close(whole(model.down.weight.grad).bfloat16(), reference.model.down.weight.grad.bfloat16(), 8)


class _Largest(TorchDispatchMode):
    """Finds the largest dense floating-point tensor that any op makes."""

    numel = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor | st.SparseTensor) for kind in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
            self.numel = max(self.numel, result.untyped_storage().nbytes() // result.itemsize)
        return result


def a_rank_holds_its_share_and_never_a_whole_dense_weight(mesh, folder):
    model, _ = twins(Network(vocabulary=192, width=192, hidden=192))
    alone, ids = copy.deepcopy(model), batch(model)
    with _Largest() as largest:
        parallelize_module(model, mesh, plan())
        train(model, optimizer := adamw(model.parameters()), ids)
        st.save(model, folder / "model.safetensors")
    assert 0 < largest.numel <= 192 * 192 / 2
    st.fallbacks(reset=True)
    train(model, optimizer, ids)
    assert not st.fallbacks().rows
    train(alone, own := adamw(alone.parameters()), ids)
    share = st.summary(alone, own).packed_bytes / mesh.size()
    assert st.summary(model, optimizer).packed_bytes == pytest.approx(share, rel=0.1)


def a_restart_is_exact(mesh, folder):
    model, _ = sharded_twins(mesh)
    optimizer, (first, second) = adamw(model.parameters()), (batch(model), batch(model))
    train(model, optimizer, first)
    st.save(model, folder / "model.safetensors")
    dcp.save(dict(named_states(model, optimizer)), checkpoint_id=folder / "run")
    train(model, optimizer, second)
    empty = Network().to("meta")
    empty.head.weight = empty.table.weight
    for start in (sharded_twins(mesh)[0], parallelize_module(Network(), mesh, plan()), empty):
        again = st.load(start, folder / "model.safetensors")
        again = parallelize_module(again, mesh, plan()) if start is empty else again
        state = dict(named_states(again, own := adamw(again.parameters())))
        dcp.load(state, checkpoint_id=folder / "run")
        set_state_dict(again, own, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        train(again, own, second)
        for ours, theirs in zip(again.parameters(), model.parameters(), strict=True):
            assert_equal(ours.to_local(), theirs.to_local())
            assert type(ours.to_local()) is type(theirs.to_local())
        assert st.summary(again, own).packed_bytes == st.summary(model, optimizer).packed_bytes


def named_states(model, optimizer):
    return zip(("model", "optimizer"), get_state_dict(model, optimizer))


@contextmanager
def refused(error, message, model):
    before = copy.deepcopy(model)
    with pytest.raises(error, match=message):
        yield
    assert_same_state(model, before)


def what_would_be_wrong_is_refused(mesh, folder):
    layer = st.sparsify(nn.Linear(4, 4), {"weight": torch.eye(4).roll(dist.get_rank(), 0)}).to(DEVICE)
    with refused(st.MaskError, "'weight' has a different mask", layer):
        parallelize_module(layer, mesh, ColwiseParallel())
    for other in (nn.Conv1d(2, 2, 1), nn.Embedding(4, 4, max_norm=1)):
        with refused(NotImplementedError, "can be sharded|cannot be sharded", other):
            parallelize_module(other, mesh, RowwiseParallel())
    model = parallelize_module(twins(Network())[0], mesh, {"head": plan()["head"]})
    with pytest.raises(RuntimeError, match="give both layers a style"):
        loss_of(model, batch(model)).backward()
    with pytest.raises(ValueError, match="is tied to one"):
        parallelize_module(model, mesh, {"table": ColwiseParallel()})
    with pytest.raises(ValueError, match="sharded already"):
        parallelize_module(model, mesh, {"head": ColwiseParallel()})
    for change in (
        st.densify,
        st.distributed.register_comm_hook,
        lambda model: st.pruning.wanda(model, 0.5, [batch(model)]),
    ):
        with pytest.raises(RuntimeError, match="after parallelize_module"):
            change(model)


CHECKS = [
    even_uneven_and_empty_shards_train_alike,
    the_stock_arguments_and_a_penalty_on_the_weights,
    autocast_and_frozen_weights,
    a_rank_holds_its_share_and_never_a_whole_dense_weight,
    a_restart_is_exact,
    what_would_be_wrong_is_refused,
]


def all_checks(rank, folder):
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for check in CHECKS:
        check(mesh, folder)
        dist.barrier()


@pytest.mark.equivalence
@pytest.mark.parametrize("world", [2, 3])
def test_on_one_mesh_dimension(world, tmp_path):
    run_ranks(all_checks, tmp_path, world=world)


def with_replicas(rank, folder):
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("dp", "tp"))

    def on_the_mesh(model):
        parallelize_module(model, mesh["tp"], plan())
        for module in (model.up, model.down, model):
            st.distributed.fully_shard(module, mesh=mesh["dp"])
        return model, adamw(model.parameters())

    def own(ids):
        return ids.chunk(2)[mesh["dp"].get_local_rank()]

    def loss_by_row(model, ids):
        return F.cross_entropy(model(ids).flatten(0, 1), ids.flip(1).flatten())

    def step(model, optimizer, ids):
        optimizer.zero_grad()
        loss_by_row(model, ids).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return whole(norm)

    packed, reference = twins(Network(vocabulary=12, hidden=12))
    (model, ours), theirs = on_the_mesh(packed), reference.optimizer(adamw)
    for _ in range(3):
        ids = batch(model)
        assert_close(step(model, ours, own(ids)), step(reference.model, theirs, ids), 256)
    st.save(model, folder / "model.safetensors")
    dcp.save(dict(named_states(model, ours)), checkpoint_id=folder / "run")
    loaded = st.load(Network(vocabulary=12, hidden=12), folder / "model.safetensors")
    for actual, expected in zip(loaded.parameters(), reference.model.parameters()):
        assert_close(actual, expected, 256)
        assert expected not in reference.masks or torch.equal(actual.mask(), reference.masks[expected])
    again, optimizer = on_the_mesh(loaded)
    dcp.load(state := dict(named_states(again, optimizer)), checkpoint_id=folder / "run")
    set_state_dict(again, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for pair in ((model, ours), (again, optimizer)):
        step(*pair, own(ids))
    for resumed, unbroken in zip(again.parameters(), model.parameters(), strict=True):
        assert_equal(resumed.to_local(), unbroken.to_local())


@pytest.mark.equivalence
def test_with_data_parallelism_on_a_mesh_of_two_dimensions(tmp_path):
    run_ranks(with_replicas, tmp_path, world=4)
