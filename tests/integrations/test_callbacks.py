"""The pruners as callbacks: the masks change, and a resumed run ends with the same bits."""

from contextlib import nullcontext

import pytest
import torch
from transformers import Trainer, TrainingArguments

import sparsetensor as st
from sparsetensor.integrations import huggingface, lightning
from tests.integrations import test_lightning
from tests.integrations.language_models import DATA, language_model
from tests.reference import assert_same_state, assert_state_packed, masks_of

pytestmark = [pytest.mark.filterwarnings("ignore:'pin_memory'"), test_lightning.pytestmark]
PRUNERS = {
    "gradual": lambda model: st.pruning.Gradual(model, 0.8, start=2, end=5, every=2),
    "rigl": lambda model: st.pruning.RigL(model, 0.8, end=6, every=2, budget="uniform"),
    "early bird": lambda model: st.pruning.EarlyBird(
        model, 0.8, every=1, budget="uniform", window=3, tolerance=0.9, average=0.5
    ),
}


def with_trainer(kind, folder, resume=None, **options):
    model = language_model("gpt2")
    pruner = PRUNERS[kind](model)
    options = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        **options,
    }
    arguments = TrainingArguments(folder, num_train_epochs=1, save_steps=1, **options)
    callbacks = [huggingface.PruningCallback(pruner)]
    trainer = Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:4], callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert pruner.steps == 6
    return trainer


def sparsity(model):
    packed = [p for p in model.parameters() if isinstance(p, st.SparseTensor)]
    return 1 - sum(p.nnz for p in packed) / sum(p.numel() for p in packed)


@pytest.mark.parametrize("kind", PRUNERS)
def test_trainer(kind, tmp_path):
    unbroken, start = with_trainer(kind, tmp_path), language_model("gpt2")
    PRUNERS[kind](start)
    assert masks_of(unbroken.model) != masks_of(start) and assert_state_packed(unbroken.optimizer) == 8
    assert sparsity(unbroken.model) == pytest.approx(0.8, abs=1e-3)
    for step in (1, 3, 4):
        resumed = with_trainer(kind, tmp_path / "again", tmp_path / f"checkpoint-{step}")
        assert_same_state(resumed.model, unbroken.model)


def test_another_runs_state_in_the_output_folder_is_not_taken(tmp_path):
    evaluating = {"eval_strategy": "steps", "eval_steps": 2}
    unbroken = with_trainer("early bird", tmp_path / "a", **evaluating)
    with_trainer("early bird", tmp_path / "b", learning_rate=0.05)
    (tmp_path / "a").rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="resume_from"):
        with_trainer("early bird", tmp_path / "b", tmp_path / "moved/checkpoint-2")
    resumed = with_trainer("early bird", tmp_path / "moved", tmp_path / "moved/checkpoint-2", **evaluating)
    assert_same_state(resumed.model, unbroken.model)
    with pytest.raises(ValueError, match="leave enable_jit_checkpoint out"):
        with_trainer("early bird", tmp_path / "c", enable_jit_checkpoint=True)


def test_a_run_is_extended_under_a_new_schedule_only_on_request(tmp_path):
    with_trainer("gradual", tmp_path)

    def resume(**options):
        pruner = st.pruning.Gradual(model := language_model("gpt2"), 0.9, end=8)
        trainer = Trainer(model, TrainingArguments(tmp_path, max_steps=8), train_dataset=DATA)
        huggingface.PruningCallback(pruner, **options).attach(trainer)
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-6"))
        return sparsity(model)

    with pytest.raises(ValueError, match="pass strict=False"):
        resume()
    assert resume(strict=False) == pytest.approx(0.9, abs=1e-3)


def test_the_best_model_comes_back_with_its_own_mask(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    trainer = with_trainer("rigl", tmp_path, greater_is_better=True, metric_for_best_model="loss", **options)
    assert trainer.state.best_global_step < 4 and sparsity(trainer.model) >= 0.799
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric, rel=1e-9)


def test_a_model_that_would_end_too_dense_is_announced(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    with pytest.warns(st.SparsityWarning, match="load_best_model_at_end has loaded the model at step"):
        with_trainer("gradual", tmp_path, greater_is_better=True, metric_for_best_model="loss", **options)
    callbacks = [huggingface.PruningCallback(st.pruning.Gradual(language_model("gpt2"), 0.8, end=9))]
    arguments = TrainingArguments(tmp_path, max_steps=2)
    with pytest.warns(st.SparsityWarning, match="at step 2"), pytest.raises(ValueError, match="very model"):
        Trainer(language_model("gpt2"), arguments, train_dataset=DATA, callbacks=callbacks).train()


@pytest.mark.parametrize("kind", PRUNERS)
def test_lightning_trainer(kind, tmp_path):
    def fit(epochs, resume=None):
        torch.manual_seed(0)
        module = test_lightning.Module()
        pruner = PRUNERS[kind](module)
        options = {"callbacks": [lightning.PruningCallback(pruner)], "accumulate_grad_batches": 2}
        trainer = test_lightning.fit(module, tmp_path, epochs, resume, **options)
        assert pruner.steps == 2 * epochs
        return module, trainer.checkpoint_callback.best_model_path

    too_short = pytest.warns(st.SparsityWarning, match="training ends at step 2, but Gradual")
    no_ticket = pytest.warns(st.SparsityWarning, match="at step 2, and EarlyBird has found no ticket")
    with {"gradual": too_short, "early bird": no_ticket}.get(kind, nullcontext()):
        broken, checkpoint = fit(1)
    unbroken, _ = fit(4)
    assert masks_of(broken) != masks_of(unbroken) and sparsity(unbroken) == pytest.approx(0.8, abs=1e-3)
    assert_same_state(fit(4, checkpoint)[0], unbroken)


@pytest.mark.parametrize("mistake", ["bare pruner", "other trainer's callback", "early bird"])
def test_a_wrong_callback_is_told_what_to_write(mistake, tmp_path):
    def wrong(model, other):
        if mistake == "early bird":
            return st.pruning.EarlyBird(model, 0.5)
        pruner = PRUNERS["gradual"](model)
        return pruner if mistake == "bare pruner" else other.PruningCallback(pruner)

    advice = r"pass PruningCallback\(pruner\) instead"
    model, module = language_model("gpt2"), test_lightning.Module()
    with pytest.raises(AttributeError, match=advice):
        Trainer(model, TrainingArguments(tmp_path), train_dataset=DATA, callbacks=[wrong(model, lightning)])
    with pytest.raises(AttributeError, match=advice):
        test_lightning.fit(module, tmp_path, 1, callbacks=[wrong(module, huggingface)])


def test_trainer_refuses_a_checkpoint_of_another_schedule(tmp_path):
    with_trainer("gradual", tmp_path)
    model = language_model("gpt2")
    callbacks = [huggingface.PruningCallback(st.pruning.Gradual(model, 0.5, start=2, end=5, every=2))]
    trainer = Trainer(model, TrainingArguments(tmp_path), train_dataset=DATA, callbacks=callbacks)
    with pytest.raises(ValueError, match=r"its sparsity is 0\.8"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))


def test_a_moved_checkpoint_needs_to_be_named(tmp_path):
    unbroken = with_trainer("early bird", tmp_path / "first")
    moved = (tmp_path / "first" / "checkpoint-2").rename(tmp_path / "moved")
    model = language_model("gpt2")
    trainer = Trainer(model, unbroken.args, train_dataset=DATA)
    callback = huggingface.PruningCallback(PRUNERS["early bird"](model)).attach(trainer)
    with pytest.raises(FileNotFoundError, match="resume_from"):
        trainer.train(resume_from_checkpoint=str(moved))
    callback.resume_from(moved)
    trainer.train(resume_from_checkpoint=str(moved))
    assert_same_state(model, unbroken.model)
