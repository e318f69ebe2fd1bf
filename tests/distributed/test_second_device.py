"""Under DDP and FSDP2, a model that was packed on the host makes and moves no mask after its first step."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

import sparsetensor as st
from sparsetensor.distributed import PackedState, TopKState, fully_shard
from tests import architectures
from tests.distributed.test_ddp import WAYS, wrapped
from tests.distributed.test_fsdp import assert_saves_as, by_ndim, can_shard, train
from tests.pattern_work import pattern_work
from tests.processes import run_ranks
from tests.reference import DEVICE, adamw, random_mask, step, twins

WORLD = 2 if can_shard(2) else 1


def work_of_each_step(model, inputs):
    optimizer, found = adamw(model.parameters()), []
    for _ in range(3):
        with pattern_work() as work:
            step(model, optimizer, inputs)
        found.append(work)
    return found


def packed_and_moved(name, device):
    model, make_inputs = architectures.build(name, dtype=torch.float32, device="cpu")
    st.sparsify(model, random_mask(model)).to(memory_format=torch.channels_last)
    return model.to(device), make_inputs().to(device)


def finished_at_once(tensor, **options):
    (future := torch.futures.Future()).set_result([tensor])
    return mock.Mock(get_future=lambda: future)


def _ddp(rank):
    for name, way, state in itertools.product(["conv", "tied"], [*WAYS, "late"], [PackedState, TopKState]):
        model, inputs = packed_and_moved(name, DEVICE)
        _, second, third = work_of_each_step(wrapped(model, way, state())[0], inputs)
        assert not second and not third, (way, state)
    # The meta device has nothing to send, so its sums are skipped, and so is the vote on regrouping.
    with (
        mock.patch.object(dist, "all_reduce", finished_at_once),
        mock.patch.object(dist.Reducer, "_rebuild_buckets", lambda reducer: False),
    ):
        for name, way in itertools.product(["conv", "tied"], ["buckets", "hook", "late"]):
            model, inputs = packed_and_moved(name, "meta")
            ddp, state = wrapped(model, way, init_sync=False)
            assert not any(work_of_each_step(ddp, inputs)[1:]) and state.bytes_sent > 0


def test_ddp_with_each_hook():
    run_ranks(_ddp)


def _fsdp(rank, folder):
    for policy in (OffloadPolicy(), CPUOffloadPolicy(pin_memory=DEVICE.type == "cuda")):
        torch.manual_seed(0)
        blank, make_inputs = architectures.build("tied")
        model, reference = twins(copy.deepcopy(blank))
        for module in (model.cpu().mix, model):
            fully_shard(module, offload_policy=policy)
        optimizer = by_ndim(model.parameters())
        train(model, optimizer, make_inputs, range(1))
        with pattern_work() as work:
            train(model, optimizer, make_inputs, range(1, 3))
        assert not work
        train(reference.model, reference.optimizer(by_ndim), make_inputs, range(3), sharded=False)
        assert_saves_as(model, reference, folder / "model.safetensors", blank)


@pytest.mark.equivalence
def test_fsdp_from_the_host_with_and_without_offload(tmp_path):
    run_ranks(_fsdp, tmp_path, world=WORLD)


def _mesh_first(rank):
    """PyTorch selects a rank's GPU when it makes a mesh, so a collective before that uses the wrong one."""
    calls = mock.Mock()
    make_mesh, all_gather = DeviceMesh.__init__, dist.all_gather_object
    with (
        mock.patch.object(DeviceMesh, "__init__", lambda *a, **k: calls.mesh() and make_mesh(*a, **k)),
        mock.patch.object(dist, "all_gather_object", lambda *a, **k: calls.compare() and all_gather(*a, **k)),
    ):
        model = fully_shard(packed_and_moved("linear", "cpu")[0])
    assert [name for name, *_ in calls.method_calls] == ["mesh", "compare"]
    mesh = model[0].weight.device_mesh
    assert (mesh.device_type, mesh.shape) == (DEVICE.type, (dist.get_world_size(),))


def test_the_mesh_chooses_the_device_before_masks_are_compared():
    run_ranks(_mesh_first, world=WORLD)
