"""Nothing that repeats leaves a tensor in a reference cycle, to wait for the garbage collector."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import sparsetensor as st
from sparsetensor.pipeline import Pipeline
from tests.distributed.test_fsdp import can_shard
from tests.pipeline.models import language_model, perceptron, rows, sentences
from tests.processes import run_over, run_ranks
from tests.reference import DEVICE, adamw, step, twins


def assert_leaves_no_tensor(work):
    for _ in range(3):  # First calls import and compile, and Python's own machinery makes cycles.
        work()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        work()
        work()
        gc.collect()
        shapes = [tuple(found.shape) for found in gc.garbage if issubclass(type(found), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not shapes, shapes


def sparse_perceptron():
    return twins(perceptron(torch.float32).to(DEVICE))[0]


def inputs():
    return rows(8, torch.float32)[0].to(DEVICE)


def test_the_check_sees_a_cycle():
    def work():
        cycle = [torch.zeros(3)]
        cycle.append(cycle)

    with pytest.raises(AssertionError):
        assert_leaves_no_tensor(work)


@pytest.mark.parametrize("offload", [False, True])
def test_training(offload):
    model = sparse_perceptron()
    optimizer = (
        st.optim.HostOffload(model.parameters(), torch.optim.AdamW) if offload else adamw(model.parameters())
    )
    assert_leaves_no_tensor(lambda: step(model, optimizer, inputs()))


@pytest.mark.parametrize("name", ["Gradual", "RigL"])
def test_mask_updates(name):
    model = perceptron(torch.float32).to(DEVICE)
    pruner, optimizer = getattr(st.pruning, name)(model, 0.6, end=5, every=1), adamw(model.parameters())
    assert_leaves_no_tensor(lambda: [step(model, optimizer, inputs()), pruner.step(optimizer)])


def test_one_shot_masks_and_early_bird():
    model = perceptron(torch.float32).to(DEVICE)
    bird = st.pruning.EarlyBird(model, 0.5)
    assert_leaves_no_tensor(bird.step)
    assert_leaves_no_tensor(lambda: st.pruning.wanda(model, 0.5, [inputs()]))
    assert_leaves_no_tensor(lambda: st.sparsify(model, st.pruning.random(model, 0.5)))


def test_checkpoints(tmp_path):
    model, path = sparse_perceptron(), tmp_path / "model.safetensors"
    assert_leaves_no_tensor(lambda: [st.save(model, path), st.load(model, path)])


def _pipeline(rank, transport):
    for stages in (1, 2):
        model, options = twins(language_model(tied=True))[0], {"transport": transport, "device": DEVICE.type}
        pipe = Pipeline(
            model, F.cross_entropy, stages=stages, microbatches=3, checkpoint=stages == 1, **options
        )
        for call in (pipe.step, pipe.evaluate):
            assert_leaves_no_tensor(lambda call=call: call(*sentences(6, 4)))
        pipe.close()


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["torch", "mpi"])
def test_pipelines(transport):
    run_over(transport, _pipeline, transport, world=2)


def _data_parallel(rank):
    packed, selected = (DistributedDataParallel(sparse_perceptron()) for _ in range(2))
    st.distributed.register_comm_hook(packed)
    selected.register_comm_hook(st.distributed.TopKState(0.1), st.distributed.topk_hook)
    sharded = [st.distributed.fully_shard(sparse_perceptron())] if can_shard(2) else []
    for model in (packed, selected, *sharded):
        optimizer = adamw(model.parameters())
        assert_leaves_no_tensor(lambda model=model, optimizer=optimizer: step(model, optimizer, inputs()))


def test_data_parallel():
    run_ranks(_data_parallel)
