"""timm's models, optimizers, EMA and checkpoints."""

import copy
import importlib

import pytest
import torch

from tests import architectures
from tests.reference import (
    DEVICE,
    assert_same_state,
    assert_state_packed,
    assert_trained_alike,
    masks_of,
    step,
    train_both,
    twins,
)

timm = pytest.importorskip("timm", reason="it needs a torchvision that imports")
importlib.import_module("timm.optim")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:timm", "error::sparsetensor.SparsityWarning")

MODELS = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "test_vit": {"img_size": 32},
}
EMAS = {
    "v1": lambda model: timm.utils.ModelEma(model, 0.5),
    "v2": lambda model: timm.utils.ModelEmaV2(model, 0.5),
    "v3": lambda model: timm.utils.ModelEmaV3(model, 0.5),
    "v3 by loop": lambda model: timm.utils.ModelEmaV3(model, 0.5, foreach=False, exclude_buffers=True),
}


def build(name):
    return timm.create_model(name, num_classes=5, **MODELS[name]).to(DEVICE, torch.float64)


class Run:
    def __init__(self, model, ema="v3"):
        self.model, self.ema = model, EMAS[ema](model)
        self.optimizer = timm.optim.create_optimizer_v2(model, lr=0.01, weight_decay=0.01)
        self.averaged = getattr(self.ema, "module", None) or self.ema.ema

    def train(self, steps):
        for number in steps:
            torch.manual_seed(number)
            step(self.model, self.optimizer, torch.randn(4, 3, 32, 32).to(DEVICE, torch.float64))
            self.ema.update(self.model)
        return self


@pytest.mark.equivalence
@pytest.mark.parametrize(("name", "ema"), list(zip(MODELS, EMAS)))
def test_a_model_and_its_ema_equal_the_reference(name, ema):
    start = build(name)
    model, reference = twins(copy.deepcopy(start))
    ours, theirs = (Run(one, ema).train(range(3)) for one in (model, reference.model))
    assert_trained_alike(model, reference, start, 1e-9)
    assert assert_state_packed(ours.optimizer) == len(reference.masks)
    assert masks_of(ours.averaged) == masks_of(model)
    torch.testing.assert_close(
        ours.averaged.state_dict(), theirs.averaged.state_dict(), rtol=1e-9, atol=1e-12
    )


def test_a_resumed_run_equals_an_unbroken_one_with_its_own_masks(tmp_path):
    unbroken = Run(twins(build("test_resnet"))[0]).train(range(2))
    resumed = Run(twins(build("test_resnet"))[0])
    options = {"model_ema": unbroken.ema, "checkpoint_dir": tmp_path, "recovery_dir": tmp_path}
    timm.utils.CheckpointSaver(unbroken.model, unbroken.optimizer, **options).save_checkpoint(0)
    timm.models.resume_checkpoint(resumed.model, tmp_path / "last.pth.tar", resumed.optimizer)
    timm.models.load_checkpoint(resumed.averaged, tmp_path / "last.pth.tar", use_ema=True)
    for run in (unbroken, resumed):
        run.train(range(2, 4))
    assert_same_state(resumed.model, unbroken.model)
    assert_same_state(resumed.averaged, unbroken.averaged)
    assert assert_state_packed(resumed.optimizer)


@pytest.mark.equivalence
@pytest.mark.parametrize(
    "name",
    [
        "adabelief",
        "adafactorbv",
        "adamp",
        "adan",
        "adopt",
        "lamb",
        "laprop",
        "lars",
        "lion",
        "madgrad",
        "mars",
        "nadamw",
        "rmsproptf",
        "lookahead_sgd",
    ],
)
def test_its_optimizers(name):
    model, make_inputs = architectures.build("linear")
    model, reference = twins(model)
    train_both(
        model,
        reference,
        make_inputs,
        lambda ps: timm.optim.create_optimizer_v2(list(ps), name, lr=0.01),
        ulps=4096,
    )
