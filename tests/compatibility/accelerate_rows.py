"""What accelerate does to a parameter in one process."""

import tempfile
from functools import partial

import torch

import sparsetensor as st
from tests.reference import assert_close, masks_of, twins

from .row import DENSIFY_FIRST, Row, Verdict, inputs, network, train


def offload(how, model, reference, row):
    import accelerate

    for one in (model, reference.model):  # Zeros alone do not tell this mask.
        one[2].weight.data[0].zero_()
    reference.start[reference.model[2].weight][0] = 0
    masks = masks_of(model)
    with tempfile.TemporaryDirectory() as folder:
        if how == "cpu_offload":
            accelerate.cpu_offload(model, torch.device("cpu"))
        elif how == "disk_offload":
            accelerate.disk_offload(model, folder, torch.device("cpu"))
        else:
            accelerate.dispatch_model(model, {"0": "cpu", "1": "cpu", "2": "disk"}, offload_dir=folder)
        for _ in range(2):
            assert model[2].weight.is_meta
            assert_close(model(inputs()), reference.model(inputs()))
        accelerate.hooks.remove_hook_from_submodules(model)
    assert masks_of(model) == masks
    train(model, reference)


def offload_language_model(model, reference, row):
    import accelerate

    from tests.integrations.language_models import language_model, logits

    for offloaded in (accelerate.cpu_offload, accelerate.disk_offload):
        model, reference = twins(language_model("gpt2", dtype=torch.bfloat16))
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            offloaded(model, *[folder] * (offloaded is accelerate.disk_offload), model.device)
            assert_close(logits(model), logits(reference.model), ulps=4)


def load_checkpoint(model, reference, row):
    import accelerate

    masks = masks_of(model)
    with tempfile.TemporaryDirectory() as folder:
        accelerate.Accelerator(cpu=True).save_model(model, folder)
        accelerate.load_checkpoint_and_dispatch(model, folder, device_map={"": "cpu"})
        assert masks_of(model) == masks
        train(model, reference)


def load_unpruned_checkpoint(model, reference, row):
    import accelerate

    unpruned = network()
    with tempfile.TemporaryDirectory() as folder:
        accelerate.Accelerator(cpu=True).save_model(unpruned, folder)
        with row.attempt(model):
            accelerate.load_checkpoint_in_model(model, folder, device_map={"": "cpu"})
        assert_close(model(inputs()), unpruned(inputs()))


def cast_layerwise(dtype, model, reference, row):
    from accelerate.big_modeling import attach_layerwise_casting_hooks

    with row.attempt(model):
        attach_layerwise_casting_hooks(model, dtype, torch.float64)
    if row.verdict is Verdict.REFUSED:
        attach_layerwise_casting_hooks(st.densify(model), dtype, torch.float64)
    attach_layerwise_casting_hooks(reference.model, dtype, torch.float64)
    assert_close(model(inputs()), reference.model(inputs()))


ROWS = [
    Row("accelerate", "`cpu_offload`", partial(offload, "cpu_offload")),
    Row("accelerate", "`disk_offload`", partial(offload, "disk_offload")),
    Row("accelerate", "`dispatch_model`", partial(offload, "dispatch_model")),
    Row("accelerate", "offloading a bfloat16 language model with a tied head", offload_language_model),
    Row("accelerate", "`load_checkpoint_and_dispatch` of its own pruned weights", load_checkpoint),
    Row(
        "accelerate",
        "the same with weights that were never pruned",
        load_unpruned_checkpoint,
        Verdict.WARNS,
        "call sparsetensor.sparsify(model, mask) again",
    ),
    Row("accelerate", "layerwise casting to bfloat16", partial(cast_layerwise, torch.bfloat16)),
    Row(
        "accelerate",
        "layerwise casting to float8",
        partial(cast_layerwise, torch.float8_e4m3fn),
        *DENSIFY_FIRST,
    ),
]
