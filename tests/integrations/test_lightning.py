import copy

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning

import sparsetensor as st
from tests import architectures
from tests.integrations.language_models import TOKENS
from tests.reference import (
    adamw,
    assert_same_state,
    assert_state_packed,
    assert_trained_alike,
    masks_of,
    random_mask,
    twins,
)

LOADER = torch.utils.data.DataLoader(TOKENS % 11, 12)
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "error::sparsetensor.SparsityWarning"
)


class Module(lightning.LightningModule):
    def __init__(self, density=None):
        super().__init__()
        self.net = architectures.build("tied", width=30, device="cpu")[0]
        if density is not None:
            st.sparsify(self, random_mask(self, density))

    def training_step(self, batch):
        return (self.net(batch) - 0.5).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return adamw(self.parameters())


def fit(module, folder, epochs, resume=None, **options):
    trainer = lightning.Trainer(default_root_dir=folder, max_epochs=epochs, devices=1, **options)
    trainer.fit(module, LOADER, LOADER, ckpt_path=resume)
    return trainer


@pytest.mark.equivalence
@pytest.mark.parametrize("options", [{}, {"gradient_clip_val": 0.01, "accumulate_grad_batches": 2}])
def test_fit_and_validate_equal_the_reference(options, tmp_path):
    start = Module()
    module, reference = twins(copy.deepcopy(start))
    ours, theirs = (fit(one, tmp_path, 2, **options) for one in (module, reference.model))
    assert_trained_alike(module, reference, start, 1e-10)
    assert assert_state_packed(ours.optimizers[0]) == 2
    loss = theirs.validate(reference.model, LOADER)[0]["loss"]
    assert ours.validate(module, LOADER, ckpt_path="best")[0]["loss"] == pytest.approx(loss, rel=1e-6)


def test_a_resumed_run_equals_an_unbroken_one_with_its_own_masks(tmp_path):
    broken, resumed = Module(0.1), Module(0.5)
    fit(unbroken := copy.deepcopy(broken), tmp_path, 3)
    checkpoint = fit(broken, tmp_path, 1).checkpoint_callback.best_model_path
    assert assert_state_packed(fit(resumed, tmp_path, 3, resume=checkpoint).optimizers[0]) == 2
    assert_same_state(resumed, unbroken)
    assert_same_state(Module.load_from_checkpoint(checkpoint, "cpu", density=0.3), broken)
    assert_same_state(st.sparsify(Module.load_from_checkpoint(checkpoint, "cpu")), broken)


def test_what_the_pruning_callback_leaves_is_taken_over(tmp_path):
    module = Module()
    pruning = ModelPruning(
        "l1_unstructured", [(module.net.mix, "weight")], amount=0.8, make_pruning_permanent=False
    )
    fit(module, tmp_path, 1, callbacks=pruning)
    assert masks_of(st.sparsify(module)).keys() == {"net.mix.weight"} and module.net.mix.weight.nnz == 180
