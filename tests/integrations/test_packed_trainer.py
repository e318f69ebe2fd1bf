"""Trainer on a model that was loaded packed: its checkpoints are packed, and resume exactly."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import sparsetensor as st
from sparsetensor.integrations.huggingface import PruningCallback, from_pretrained, save_pretrained
from sparsetensor.integrations.peft import keep_sparse
from tests.integrations.families import dense_model, packed_model
from tests.integrations.language_models import DATA
from tests.optim.test_on_values import eight_bit_adamw
from tests.reference import Reference, assert_same_state, assert_trained_alike, masks_of, random_mask

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'", "error::sparsetensor.SparsityWarning")


def train(model, folder, resume=None, extras=None, **options):
    arguments = TrainingArguments(folder, num_train_epochs=1, save_steps=3, learning_rate=1e-3, **options)
    trainer = Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:8], **extras or {})
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer.model


@pytest.mark.equivalence
def test_training_equals_the_reference(tmp_path):
    start = dense_model("tied llama", torch.float64)
    reference = Reference(start, mask := random_mask(start))
    save_pretrained(st.sparsify(copy.deepcopy(start), mask), tmp_path / "start")
    options = {
        "gradient_checkpointing": True,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "load_best_model_at_end": True,
    }
    model = train(from_pretrained(tmp_path / "start"), tmp_path / "ours", **options)
    train(reference.model, tmp_path / "theirs", **options)
    assert_trained_alike(model, reference, start, 1e-5)


@pytest.mark.parametrize(
    ("family", "way"),
    [
        ("gpt2", "full"),
        ("mixtral", "full"),
        ("tied llama", "8-bit"),
        ("tied llama", "RigL"),
        ("gpt2", "LoRA"),
    ],
)
def test_checkpoints_are_packed_and_resume_exactly(family, way, tmp_path):
    save_pretrained(packed_model(family), tmp_path / "start")

    def run(folder, source="start", resume=None):
        model, extras = from_pretrained(tmp_path / source), {}
        if way == "8-bit":
            options = {"optimizer": eight_bit_adamw("bitsandbytes.optim"), "lr": 1e-3, "min_8bit_size": 256}
            extras = {"optimizer_cls_and_kwargs": (st.optim.OnValues, options)}
        elif way == "RigL":
            extras = {"callbacks": [PruningCallback(st.pruning.RigL(model, end=6, every=2))]}
        elif way == "LoRA":
            torch.manual_seed(0)
            model = get_peft_model(model, keep_sparse(LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)))
        return train(model, tmp_path / folder, resume, extras)

    unbroken, checkpoint = run("unbroken"), tmp_path / "unbroken" / "checkpoint-3"
    assert_same_state(run("resumed", resume=checkpoint), unbroken)
    if way != "LoRA":
        assert_same_state(run("from-the-checkpoint", source=checkpoint, resume=checkpoint), unbroken)
        assert_same_state(from_pretrained(tmp_path / "unbroken" / "checkpoint-6"), unbroken.cpu())
        size = (checkpoint / "model.safetensors").stat().st_size
        assert size < 1.05 * (tmp_path / "start" / "model.packed.safetensors").stat().st_size
        assert (masks_of(unbroken) == masks_of(from_pretrained(tmp_path / "start"))) == (way != "RigL")


def test_one_shard_or_another_models_tensors_are_refused_before_anything_changes(tmp_path):
    save_pretrained(packed_model("llama"), tmp_path / "shards", max_shard_size="20kB")
    save_pretrained(packed_model("llama"), tmp_path / "whole")
    model = from_pretrained(tmp_path / "shards")
    before, other = copy.deepcopy(model), load_file(tmp_path / "whole" / "model.packed.safetensors")
    with pytest.raises(ValueError, match="one shard"):
        model.load_state_dict(load_file(min((tmp_path / "shards").glob("*.safetensors"))), strict=False)
    with pytest.raises(ValueError, match=r"does not fit the model: in 'lm_head.weight'"):
        model.load_state_dict(other | {"lm_head.weight": other["lm_head.weight"][1:]})
    assert_same_state(model, before)
