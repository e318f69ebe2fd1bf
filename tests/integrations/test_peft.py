"""LoRA on a frozen packed base."""

import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import sparsetensor as st
from tests.integrations.language_models import NAMES, language_model, logits
from tests.integrations.test_transformers import train
from tests.reference import (
    Reference,
    assert_close,
    assert_same_state,
    assert_trained_alike,
    masks_of,
    random_mask,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'", "ignore:fan_in_fan_out")


def with_lora(base, **options):
    torch.manual_seed(0)
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **options))


@pytest.mark.equivalence
@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in NAMES), ("llama", {"use_dora": True, "modules_to_save": ["norm"]})],
)
def test_training_equals_the_reference_and_gives_the_base_no_gradient(name, options, tmp_path):
    base, reference = twins(language_model(name))
    model, reference.model = with_lora(base, **options), with_lora(reference.model, **options)
    start = copy.deepcopy(reference.model)
    for one in (model, reference.model):
        train(one, tmp_path)
    assert_trained_alike(model, reference, start, 1e-5)
    model(input_ids=torch.ones(1, 3, dtype=torch.long, device=model.device)).logits.sum().backward()
    assert all(
        p.grad is None
        for p in reference.masks.keys() | {p for p in model.parameters() if isinstance(p, st.SparseTensor)}
    )


def test_a_resumed_run_equals_an_unbroken_one_and_the_adapter_loads_alone(tmp_path):
    base, _ = twins(language_model("llama"))
    unbroken, resumed = (with_lora(copy.deepcopy(base)) for _ in range(2))
    train(unbroken, tmp_path / "first")
    train(resumed, tmp_path / "second", resume=tmp_path / "first" / "checkpoint-3")
    assert_same_state(resumed, unbroken)
    loaded = PeftModel.from_pretrained(base, tmp_path / "first" / "checkpoint-6")
    assert torch.equal(logits(loaded), logits(unbroken))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merge_raises_and_is_exact_after_densify(name, safe_merge):
    model = with_lora(twins(language_model(name))[0], init_lora_weights=False)
    before = logits(model)
    with pytest.raises(RuntimeError, match="densify"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(model), before)
    assert_close(logits(st.densify(model).merge_and_unload(safe_merge=safe_merge)), before, ulps=256)


def test_masks_made_for_the_base_fit_the_wrapped_model_and_adapters_stay_dense():
    base = language_model("llama")
    mask = random_mask(base)
    zeroed = with_lora(Reference(base, mask).model)
    given, found = masks_of(st.sparsify(with_lora(base), mask)), masks_of(st.sparsify(zeroed))
    assert given == found and len(given) == len(mask)
    assert any(".base_layer." in name for name in given) and not any("lora" in name for name in given)
