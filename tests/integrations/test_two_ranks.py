"""`register_comm_hook(model)` is the one added line where a trainer builds DDP."""

import copy
import os

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment

import sparsetensor as st
from tests.integrations import test_accelerate, test_lightning, test_transformers
from tests.integrations.language_models import language_model
from tests.processes import run_ranks
from tests.reference import assert_state_packed, assert_trained_alike, twins

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="a trainer wants a GPU for each rank")


def with_trainer(model, folder):
    return test_transformers.train(model, folder, use_cpu=not torch.cuda.is_available()).optimizer


def with_accelerate(model, folder):
    return test_accelerate.train(model, 2)


def with_lightning(model, folder):
    strategy = lightning.pytorch.strategies.DDPStrategy(cluster_environment=LightningEnvironment())
    trainer = lightning.Trainer(default_root_dir=folder, max_epochs=2, devices=2, strategy=strategy)
    trainer.fit(model, test_lightning.LOADER, test_lightning.LOADER)
    return trainer.optimizers[0]


def _equals_the_reference(rank, folder):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    os.environ.update(zip(names, map(str, (rank, rank, 2, 2))), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    os.environ["ACCELERATE_USE_CPU"] = str(not torch.cuda.is_available())
    for train in (with_trainer, with_accelerate, with_lightning):
        start = test_lightning.Module() if train is with_lightning else language_model("gpt2")
        model, reference = twins(copy.deepcopy(start))
        state = st.distributed.register_comm_hook(model)
        assert assert_state_packed(train(model, folder)) == len(reference.masks)
        train(reference.model, folder)
        assert_trained_alike(model, reference, start, 1e-5)
        assert state._buckets_are_packed and 0 < state.bytes_sent < 0.5 * state.bytes_dense, train
        flat = torch.cat([p.detach().flatten() for p in model.parameters()])
        weights = [torch.empty_like(flat) for _ in range(2)]
        dist.all_gather(weights, flat)
        assert torch.equal(*weights)


@pytest.mark.equivalence
def test_each_trainer_equals_its_dense_masked_run(tmp_path):
    run_ranks(_equals_the_reference, tmp_path)
