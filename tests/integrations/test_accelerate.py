import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file

import sparsetensor as st
from tests.integrations.language_models import DATA, language_model
from tests.reference import (
    adamw,
    assert_equal,
    assert_same_state,
    assert_state_packed,
    assert_trained_alike,
    twins,
)


def train(model, epochs, save_to=None, resume_from=None):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    loader = torch.utils.data.DataLoader(DATA, 12)
    model, optimizer, loader = accelerator.prepare(model, adamw(model.parameters()), loader)
    torch.manual_seed(0)
    if resume_from:
        accelerator.load_state(resume_from)
    for epoch in range(epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        if save_to and epoch == 0:
            accelerator.save_state(save_to)
    return optimizer


@pytest.mark.equivalence
def test_training_equals_the_reference():
    model, reference = twins(language_model("gpt2"))
    assert assert_state_packed(train(model, 2)) == len(reference.masks)
    train(reference.model, 2)
    assert_trained_alike(model, reference, language_model("gpt2"), 1e-5)


def test_a_resumed_run_equals_an_unbroken_one_with_its_own_masks(tmp_path):
    unbroken, resumed = language_model("gpt2"), language_model("gpt2")
    for model, sparsity in ((unbroken, 0.9), (resumed, 0.5)):
        st.sparsify(model, st.pruning.magnitude(model, sparsity, budget="uniform"))
    train(unbroken, 2, save_to=tmp_path)
    assert assert_state_packed(train(resumed, 1, resume_from=tmp_path))
    assert_same_state(resumed, unbroken)


def test_save_model_writes_dense_safetensors(tmp_path):
    model, reference = twins(language_model("gpt2"))
    for name, one in (("ours", model), ("theirs", reference.model)):
        Accelerator().save_model(one, tmp_path / name)
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert_equal(ours[name], theirs[name])
