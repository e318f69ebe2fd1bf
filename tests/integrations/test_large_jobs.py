"""The recipes for Trainer, accelerate and Lightning on two ranks: FSDP2, top-k, logs and resuming."""

import os
from functools import partial

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import LlamaForCausalLM, Trainer, TrainingArguments

import sparsetensor as st
from sparsetensor.integrations import huggingface
from sparsetensor.integrations.lightning import PruningCallback
from sparsetensor.model.sharded import weights_by_id
from tests.distributed.modes import PRUNERS, assert_same_model, blank_model, config, masks
from tests.distributed.test_fsdp import run_sharded
from tests.reference import DEVICE

TOKENS = torch.randint(23, (28, 6), generator=torch.Generator().manual_seed(0))
ON_CPU = DEVICE.type == "cpu"
METHODS = [
    "early bird",
    pytest.param("gradual", marks=pytest.mark.slow),
    pytest.param("rigl", marks=pytest.mark.slow),
]


def as_under_torchrun(rank):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    os.environ.update(zip(names, map(str, (rank, rank, 2, 2))), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    os.environ["ACCELERATE_USE_CPU"] = str(ON_CPU)
    initialize = AcceleratorState.__init__

    def as_on_gpus(state, *args, fsdp_plugin=None, **options):
        """accelerate accepts an FSDP plugin only if it finds GPUs, although FSDP2 runs on the CPU."""
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = as_on_gpus if ON_CPU else initialize


def new_model(*, sharded):
    torch.manual_seed(0)
    model = blank_model()
    for module in (*model.model.layers, model) if sharded else ():
        st.distributed.fully_shard(module)
    return st.distributed.materialize(model, device=DEVICE)


def whole(model):
    return {weight.name: weight.gathered() for weight in weights_by_id(model).values()}


def logged(folder):
    (file,) = folder.rglob("events.*")
    events = EventAccumulator(str(file)).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def run_recipe(rank, recipe, folder):
    """Run one of the manual's recipes, with the names that it takes for granted."""
    as_under_torchrun(rank)
    os.chdir(folder)
    kinds = Accelerator, FullyShardedDataParallelPlugin, LlamaForCausalLM, Trainer
    names = {kind.__name__: kind for kind in (*kinds, torch, lightning)}
    names |= {"st": st, "config": config(), "checkpoint": None, "loader": torch.utils.data.DataLoader(TOKENS)}
    names["data"] = [{"input_ids": row, "labels": row} for row in TOKENS]
    names["TrainingArguments"] = partial(TrainingArguments, use_cpu=ON_CPU)
    exec(recipe, names)
    assert masks(whole(names.get("model") or names["trainer"].lightning_module))


def with_trainer(model, pruner, folder, checkpoint=None, **options):
    options |= {"per_device_train_batch_size": 2, "learning_rate": 0.01, "use_cpu": ON_CPU}
    arguments = TrainingArguments(folder, num_train_epochs=1, save_steps=1, disable_tqdm=True, **options)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS])
    callback = huggingface.PruningCallback(pruner).attach(trainer)
    if checkpoint:
        callback.resume_from(checkpoint)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    dist.barrier()
    return whole(model)


def _trainer_under_fsdp(rank, folder, method):
    as_under_torchrun(rank)
    with pytest.raises(RuntimeError, match=r"pass TrainingArguments\(fsdp=True"):
        with_trainer(new_model(sharded=True), None, folder / "refused")

    def run(name, checkpoint=None, *, sharded=True):
        model = new_model(sharded=sharded)
        options = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}} if sharded else {}
        return with_trainer(model, PRUNERS[method](model), folder / name, checkpoint, **options)

    under_ddp, unbroken = run("ddp", sharded=False), run("unbroken")
    assert masks(unbroken)
    assert_same_model(unbroken, under_ddp, 1e-3)
    for step in (3, 6):
        assert_same_model(run("again", folder / "unbroken" / f"checkpoint-{step}"), unbroken, 0)


@pytest.mark.parametrize("method", METHODS)
def test_trainer_under_fsdp(method, tmp_path):
    run_sharded(_trainer_under_fsdp, tmp_path, method)


def _trainer_with_topk(rank, folder):
    as_under_torchrun(rank)

    def run(name, checkpoint=None, **options):
        model = new_model(sharded=False)
        pruner = PRUNERS["gradual"](model)
        state = st.distributed.register_comm_hook(model, st.distributed.TopKState(density=0.05))
        return with_trainer(model, pruner, folder / name, checkpoint, **options), state

    unbroken, state = run("unbroken", report_to="tensorboard", logging_steps=1)
    resumed, resumed_state = run("again", folder / "unbroken" / "checkpoint-3")
    assert_same_model(resumed, unbroken, 0)
    assert (resumed_state.steps, resumed_state.bytes_sent) == (7, state.bytes_sent)
    scalars = logged(folder / "unbroken")
    assert scalars["train/sparsity"][0] == 0 and scalars["train/sparsity"][-1] == pytest.approx(0.8, abs=0.01)
    assert scalars["train/bytes_sent"][-1] == state.bytes_sent and len(scalars["train/loss"]) == 7
    assert len(scalars["train/sparsity/model.layers.1.mlp.up_proj.weight"]) == 7


def test_trainer_logs_the_sparsity_and_the_traffic_and_resumes_top_k_exactly(tmp_path):
    run_sharded(_trainer_with_topk, tmp_path)


def _accelerate_under_fsdp(rank, folder, method):
    as_under_torchrun(rank)

    def run(checkpoint=None):
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
        accelerator, model = Accelerator(fsdp_plugin=plugin), new_model(sharded=True)
        pruner = PRUNERS[method](model)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
        if checkpoint:
            st.load(model, checkpoint / "packed.safetensors")
            accelerator.load_state(checkpoint)
            dcp.load(state := pruner.state_dict(), checkpoint_id=checkpoint / "pruner")
            pruner.load_state_dict(state)
        for batch in TOKENS.view(7, 2, 2, 6)[pruner.steps :, rank].to(DEVICE):
            optimizer.zero_grad()
            accelerator.backward(model(batch, labels=batch).loss)
            optimizer.step()
            pruner.step(optimizer)
            if checkpoint is None and pruner.steps in (3, 6):
                accelerator.save_state(saved := folder / str(pruner.steps))
                st.save(model, saved / "packed.safetensors")
                dcp.save(pruner.state_dict(), checkpoint_id=saved / "pruner")
        return whole(model)

    unbroken = run()
    assert masks(unbroken)
    for step in (3, 6):
        assert_same_model(run(folder / str(step)), unbroken, 0)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_accelerate_under_fsdp(method, tmp_path):
    run_sharded(_accelerate_under_fsdp, tmp_path, method)


class Module(lightning.LightningModule):
    def __init__(self, model=None):
        super().__init__()
        self.model = model

    def configure_model(self):
        self.model = self.model or new_model(sharded=True)

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(module, pruner, strategy, folder, checkpoint=None):
    """Train for seven epochs of one step each, and keep every checkpoint."""
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    options = {"logger": TensorBoardLogger(folder), "log_every_n_steps": 1, "enable_progress_bar": False}
    callbacks = [PruningCallback(pruner), saving]
    trainer = lightning.Trainer(max_epochs=7, devices=2, strategy=strategy, callbacks=callbacks, **options)
    trainer.ckpt_path = checkpoint
    trainer.fit(module, torch.utils.data.DataLoader(TOKENS[:4], 2))
    dist.barrier()
    return whole(module)


def _lightning(rank, folder, method):
    as_under_torchrun(rank)

    def under_fsdp(name, checkpoint=None):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        return fit(Module(), PRUNERS[method], strategy, folder / name, checkpoint)

    def with_topk(name, checkpoint=None):
        module = Module(new_model(sharded=False))
        st.distributed.register_comm_hook(module, st.distributed.TopKState(density=0.05))
        strategy = DDPStrategy(cluster_environment=LightningEnvironment())
        return fit(module, PRUNERS[method](module), strategy, folder / name, checkpoint)

    for run in (under_fsdp, with_topk):
        unbroken = run(run.__name__)
        assert masks(unbroken)
        for step in (3, 6):
            assert_same_model(run("again", folder / run.__name__ / f"step={step}.ckpt"), unbroken, 0)
    scalars = logged(folder / "with_topk")
    assert scalars["sparsity"][-1] >= 0.49 and 0 < scalars["bytes_sent"][-1] < scalars["bytes_dense"][-1]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_lightning_under_fsdp_and_with_top_k(method, tmp_path):
    run_sharded(_lightning, tmp_path, method)
