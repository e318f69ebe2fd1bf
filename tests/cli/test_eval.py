"""`sparsetensor eval`."""

import itertools
import json
import math
import types

import pytest
import torch
import torch.nn.functional as F

import sparsetensor as st
from sparsetensor.cli import evaluate, main

transformers = pytest.importorskip("transformers")

from sparsetensor.integrations.huggingface import generate_calibration, measuring, save_pretrained  # noqa: E402
from tests.cli.test_prune import text_rows  # noqa: E402
from tests.cli.tiny_folders import TEXT, save_folder, tiny_model, tiny_tokenizer  # noqa: E402


@pytest.fixture
def models(tmp_path, monkeypatch):
    """A float32 model whose predictions are far from uniform, and its pruned twin. Both are saved."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    dense, pruned = (tiny_model("llama", initializer_range=0.3).float() for _ in range(2))
    save_folder(dense, "dense")
    save_pretrained(st.sparsify(pruned, st.pruning.magnitude(pruned, 0.3, include="layers")), "packed")
    return [transformers.AutoModelForCausalLM.from_pretrained(name) for name in ("dense", "packed")]


def run(*options):
    return main(
        ["eval", "packed", "--dense", "dense", "--rows", "3", "--context", "16", "--device", "cpu", *options]
    )


@pytest.mark.parametrize("tokens_a_pass", [4, 32])
@torch.no_grad()
def test_the_figures_are_those_of_a_direct_computation(models, capsys, monkeypatch, tokens_a_pass):
    monkeypatch.setattr(measuring, "_FEW_LOGITS", 0)
    monkeypatch.setattr(measuring, "_TOKENS_AT_ONCE", tokens_a_pass)
    monkeypatch.setattr(transformers.PreTrainedModel, "num_parameters", lambda model: 0)
    assert run("--text", "text.txt", "--prompt", "Hi", "--json") == 0
    report, rows = json.loads(capsys.readouterr().out), text_rows(3)
    assert report["version"] == 1
    assert list(report["texts"]) == ["text.txt", "the model's conversations", "the model's documents"]
    dense, pruned = (model(rows, labels=rows) for model in models)
    theirs, ours = (output.logits[:, :-1].flatten(0, 1).log_softmax(-1) for output in (dense, pruned))
    expected = {
        "tokens": 45,
        "dense_perplexity": math.exp(dense.loss),
        "pruned_perplexity": math.exp(pruned.loss),
        "kl_divergence": F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item(),
        "top1_agreement": (ours.argmax(1) == theirs.argmax(1)).float().mean().item(),
    }
    assert report["texts"]["text.txt"] == pytest.approx(expected, rel=1e-4)
    assert 0 < expected["top1_agreement"] < 1
    tokenizer = tiny_tokenizer()
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"][:, -11:]
    for name, model in zip(("dense", "pruned"), models):
        answer = model.generate(prompt, max_new_tokens=11, do_sample=False)[0, prompt.shape[1] :]
        assert report["replies"][0][name] == tokenizer.decode(answer[answer != 2]).strip()
        assert report["weight_bytes"][name] == pytest.approx(st.summary(model).packed_bytes, rel=0.05)


def test_held_out_text_is_no_calibration_text_and_scores_no_given_token(models):
    dense, tokenizer = models[0], tiny_tokenizer()
    calibration = torch.cat([batch["input_ids"] for batch in generate_calibration(dense, tokenizer, 6, 24)])
    kinds = measuring.held_out_text(dense, tokenizer, 2, 24)
    for ids, is_scored in kinds.values():
        assert not (ids[:, None] == calibration).all(-1).any()
        assert not is_scored[:, :2].any() and is_scored[:, -4:].any()
    assert list(measuring.held_out_text(dense, tiny_tokenizer(None), 2, 24)) == ["the model's documents"]


def test_a_changing_load_slows_both_models_alike(models, monkeypatch):
    # On this clock, everything takes five times as long from the middle of the measurement on.
    ticks = itertools.accumulate([1] * 8 + [5] * 8)
    monkeypatch.setattr(measuring, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks)))
    speeds = measuring.tokens_per_second(dict(zip("ab", models)), torch.arange(3, 19))
    assert speeds == {"a": 8 / 5, "b": 8 / 5}


def test_replies_stand_side_by_side_as_plain_text():
    accuracy = measuring.Accuracy(10, 2.0, math.inf, math.nan, 0.5)
    reply = measuring.Reply("Hi\x1b[2J", "word " * 12 + "\x1b[31m", "")
    report = measuring.Report({"a\nb": accuracy}, [reply], {"dense": 2000}, {"dense": 3.0})
    printed = evaluate.as_text(report)
    assert all(line.isprintable() for line in printed.split("\n"))
    assert printed.splitlines()[-2].startswith("  dense: word word")
    assert printed.splitlines()[-2].endswith("| pruned: (an empty reply)")
    assert json.loads(evaluate._as_json(report))["texts"]["a\nb"]["kl_divergence"] is None


def test_a_model_of_another_vocabulary_is_refused(models, capsys):
    assert run("--prompt", " ") == 1 and "is empty" in capsys.readouterr().err
    save_folder(tiny_model("llama", vocab_size=310), "dense")
    assert run() == 1 and "their vocabularies differ" in capsys.readouterr().err
