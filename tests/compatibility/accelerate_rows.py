"""What accelerate does to a parameter in one process."""

import tempfile
from functools import partial

import torch

from tests.reference import assert_close, masks_of, twins

from .row import Row, inputs, train


def offload(how, model, reference, row):
    import accelerate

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


_BY_NONZEROS = "The disk holds dense weights, so a kept weight that is exactly zero comes back pruned"
ROWS = [
    Row("accelerate", "`cpu_offload`", partial(offload, "cpu_offload")),
    Row("accelerate", "`disk_offload`", partial(offload, "disk_offload"), note=_BY_NONZEROS),
    Row("accelerate", "`dispatch_model`", partial(offload, "dispatch_model")),
    Row("accelerate", "offloading a bfloat16 language model with a tied head", offload_language_model),
]
