"""`generate_calibration`."""

import contextlib
import copy
import re

import pytest
import torch

from tests.reference import assert_same_state

pytest.importorskip("transformers")

from sparsetensor.integrations.huggingface import generate_calibration
from sparsetensor.integrations.huggingface.calibration import growing_cache, own_text
from sparsetensor.integrations.huggingface.calibration.own_text import sample_rows
from tests.cli.tiny_folders import tiny_model, tiny_tokenizer


def sampled(model, tokenizer, *options):
    return torch.cat([batch["input_ids"] for batch in generate_calibration(model, tokenizer, *options)])


def predicting(probabilities):
    """Return a model that gives the same probabilities after any text."""
    model, logits = tiny_model("llama", max_position_embeddings=512).float(), torch.full((300,), -torch.inf)
    logits[list(probabilities)] = torch.tensor(list(probabilities.values())).log()
    model.lm_head.register_forward_hook(lambda layer, args, output: logits.expand_as(output))
    return model


def test_it_is_seeded_shows_progress_and_changes_nothing(capsys):
    model, tokenizer = tiny_model("gpt2").train(), tiny_tokenizer()
    before, generator = copy.deepcopy(model), torch.get_rng_state()
    rows = sampled(model, tokenizer, 6, 24)
    assert "sampling the model's own text: 100%" in capsys.readouterr().err
    assert rows.shape == (6, 24) and len(rows.unique(dim=0)) == 6
    assert (rows[:, 0] == tokenizer.bos_token_id).all() and rows.max() < len(tokenizer)
    assert torch.equal(rows, sampled(model, tokenizer, 6, 24))
    assert not (rows == sampled(model, tokenizer, 6, 24, 1)).all(1).any()
    assert model.training and torch.equal(generator, torch.get_rng_state())
    assert model.generation_config == before.generation_config
    assert_same_state(model, before)


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "bloom", "gemma3_text", "deepseek_v3", "qwen3_next", "mamba"]
)
def test_the_cache_that_grows_in_place_gives_the_logits_of_the_usual_one(kind, monkeypatch):
    model, logits = tiny_model(kind).float(), []
    model.register_forward_hook(lambda model, args, output: logits.append(output.logits))
    monkeypatch.setattr(growing_cache, "_SPARE_TOKENS", 4)
    sampled(model, tiny_tokenizer(), 3, 20)
    monkeypatch.setattr(own_text, "growing_cache", contextlib.nullcontext)
    sampled(model, tiny_tokenizer(), 3, 20)
    torch.testing.assert_close(logits[:19], logits[19:])


def test_the_cache_is_copied_only_when_its_spare_room_is_used_up(monkeypatch):
    model, copies, update = tiny_model("llama"), [], growing_cache.DynamicLayer.update
    monkeypatch.setattr(growing_cache, "_SPARE_TOKENS", 9)
    monkeypatch.setattr(
        growing_cache.DynamicLayer, "update", lambda *args, **_: copies.append(1) or update(*args)
    )
    sampled(model, tiny_tokenizer(), 3, 20)
    assert len(copies) == 3 * model.config.num_hidden_layers


def test_tokens_follow_the_model_and_not_its_generation_config():
    model = predicting({100: 0.7, 101: 0.3})
    model.generation_config.update(repetition_penalty=5.0, suppress_tokens=[100], num_beams=2, max_length=5)
    ids, is_sampled = sample_rows(model, tiny_tokenizer(), 0, 70, 24, "0", progress=False)
    assert set(ids[is_sampled].tolist()) == {100, 101}
    assert (ids[is_sampled] == 100).float().mean() == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize("ending", [0.1, 1e-9])
def test_a_third_of_the_rows_are_conversations_also_if_the_model_ends_no_turn(ending):
    tokenizer = tiny_tokenizer()
    model = predicting({tokenizer.convert_tokens_to_ids("x"): 1 - ending, tokenizer.eos_token_id: ending})
    conversation, *documents = tokenizer.batch_decode(sampled(model, tokenizer, 3, 400))
    assert re.match(r"<s><user>[A-Z][\w ]*</s><assistant>x*</s><user>[A-Z]", conversation)
    assert all("<user>" not in document and "\n\n" in document for document in documents)


def test_without_a_template_all_rows_are_documents():
    tokenizer = tiny_tokenizer(None)
    assert "<user>" not in "".join(tokenizer.batch_decode(sampled(tiny_model("llama"), tokenizer, 3, 16)))


@pytest.mark.parametrize(
    ("options", "message"),
    [((0, 16), "rows must be"), ((2, 1), "context must be"), ((2, 25), "at most 24"), ((2, 16, -1), "seed")],
)
def test_wrong_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        sampled(tiny_model("llama"), tiny_tokenizer(), *options)


def test_outputs_that_are_not_finite_are_named():
    with pytest.raises(ValueError, match="outputs hold NaN"):
        sampled(predicting({5: torch.nan}), tiny_tokenizer(), 1, 16)
