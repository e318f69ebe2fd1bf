"""Hugging Face's Trainer, `generate` and `save_pretrained`, with default arguments."""

import copy

import pytest
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import sparsetensor as st
from sparsetensor.cli import main
from tests.integrations.language_models import DATA, NAMES, TOKENS, language_model, logits
from tests.processes import run_python
from tests.reference import (
    DEVICE,
    assert_close,
    assert_same_state,
    assert_state_packed,
    assert_trained_alike,
    masks_of,
    random_mask,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'")


def train(model, folder, resume=None, **options):
    arguments = TrainingArguments(folder, num_train_epochs=1, save_steps=3, **options)
    trainer = Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:8])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def pruned(name, sparsity, seed=0):
    model = language_model(name, seed)
    return st.sparsify(model, st.pruning.magnitude(model, sparsity, budget="uniform"))


@pytest.mark.equivalence
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in NAMES),
        ("gpt2", {"gradient_checkpointing": True, "gradient_accumulation_steps": 2, "weight_decay": 0.1}),
        ("gpt2", {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}),
    ],
)
def test_training_equals_the_reference_without_a_dense_op(name, options, tmp_path):
    model, reference = twins(language_model(name))
    start = language_model(name)
    st.fallbacks(reset=True)
    ours = train(model, tmp_path / "ours", **options)
    assert [row.op for row in st.fallbacks().rows] == []
    theirs = train(reference.model, tmp_path / "theirs", **options)
    assert_trained_alike(model, reference, start, 1e-5)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-6)
    assert assert_state_packed(ours.optimizer) == len(reference.masks)


@pytest.mark.equivalence
def test_mixed_precision_follows_the_reference(tmp_path):
    start = language_model("llama", dtype=torch.float32)
    model, reference = twins(copy.deepcopy(start))
    in_float32 = copy.deepcopy(model)
    # Under this backend torch multiplies, so both models round alike on any CPU.
    with st.backend("torch"):
        for one, bf16 in ((model, True), (reference.model, True), (in_float32, False)):
            train(one, tmp_path, bf16=bf16, use_cpu=DEVICE.type == "cpu", save_strategy="no")
    assert_trained_alike(model, reference, start, 0.01)
    with pytest.raises(AssertionError):
        assert_trained_alike(in_float32, reference, start, 0.01)


@pytest.fixture(scope="module", params=NAMES)
def unbroken(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return request.param, train(pruned(request.param, 0.9), folder).model, folder / "checkpoint-3"


@pytest.mark.parametrize("sparsity", [0.9, 0.5, "from the checkpoint"])
def test_a_resumed_run_equals_an_unbroken_one_with_its_own_masks(unbroken, sparsity, tmp_path):
    name, expected, checkpoint = unbroken
    if isinstance(sparsity, str):
        model = st.sparsify(AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float64))
    else:
        model = pruned(name, sparsity)
    trainer = train(model, tmp_path, resume=checkpoint)
    assert_same_state(model, expected)
    assert assert_state_packed(trainer.optimizer) == len(masks_of(expected))
    assert (checkpoint / "optimizer.pt").stat().st_size < 0.6 * (
        checkpoint / "model.safetensors"
    ).stat().st_size


def test_a_resume_never_regrows_silently(unbroken, tmp_path):
    name, _, checkpoint = unbroken
    with pytest.warns(st.SparsityWarning, match="dropped"), pytest.raises(st.MaskError, match="another mask"):
        train(pruned(name, 0.5, seed=1), tmp_path, resume=checkpoint)
    with pytest.raises(st.MaskError, match="model is dense"):
        train(language_model(name), tmp_path, resume=checkpoint)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 3}])
def test_generate(name, options):
    model, reference = twins(language_model(name).eval())
    outputs = []
    for one in (model, reference.model):
        torch.manual_seed(0)
        outputs.append(one.generate(TOKENS[:2].to(DEVICE), max_new_tokens=8, **options))
    assert outputs[0].shape == (2, 20) and torch.equal(*outputs)


@pytest.mark.slow
def test_save_pretrained_is_read_without_this_library(tmp_path):
    for name, shard in zip(NAMES, ("50GB", "20KB")):
        model, reference = twins(language_model(name))
        model.save_pretrained(tmp_path / name, max_shard_size=shard)
        torch.save((TOKENS[:4], logits(reference.model).cpu()), tmp_path / name / "expected.pt")
    assert len(list(tmp_path.glob("llama/*.safetensors"))) > 1
    source = f"""
        import pathlib, sys, torch, transformers
        sys.modules["sparsetensor"] = None
        for folder in pathlib.Path({str(tmp_path)!r}).iterdir():
            model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
            tokens, expected = torch.load(folder / "expected.pt")
            torch.testing.assert_close(model(tokens).logits, expected)
            print(any(info.values()))
    """
    assert run_python(source).split() == ["False", "False"]


@pytest.mark.parametrize(("name", "shard"), list(zip(NAMES, ("50GB", "20KB"))))
def test_a_folder_is_packed_loaded_into_an_empty_model_and_unpacked(name, shard, tmp_path):
    model, reference = twins(language_model(name, dtype=torch.float32))
    stored = copy.deepcopy(reference.model)
    if name == "gpt2":  # As its published checkpoints have it.
        stored.transformer.h[0].attn.register_buffer("bias", torch.ones(1, 1, 32, 32).tril())
    stored.save_pretrained(tmp_path / "dense", max_shard_size=shard)
    assert main(["pack", str(tmp_path / "dense"), str(tmp_path / "packed")]) == 0
    names = {path.name for path in (tmp_path / "packed").iterdir()}
    assert names == {"config.json", "generation_config.json", "model.packed.safetensors"}
    with pytest.raises(OSError, match=r"model\.safetensors"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    with init_empty_weights():
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "packed"))
    empty.tie_weights()
    assert_same_state(st.load(empty, tmp_path / "packed").to(DEVICE), model)
    assert_close(logits(empty), logits(reference.model))
    assert main(["unpack", str(tmp_path / "packed"), str(tmp_path / "back")]) == 0
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "back").to(DEVICE)
    assert_same_state(back, reference.model)
    assert len(list(back.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize("name", NAMES)
def test_resizing_embeddings_works_or_names_densify(name):
    model = language_model(name)
    model, reference = twins(model, random_mask(model))
    before = logits(model)
    with pytest.raises(RuntimeError, match="densify"):
        model.resize_token_embeddings(60)
    assert torch.equal(logits(model), before)
    st.sparsify(st.densify(model).resize_token_embeddings(60) and model)
    assert_close(logits(model)[..., :50], logits(reference.model))
