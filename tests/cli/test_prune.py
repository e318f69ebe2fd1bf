"""`sparsetensor prune`: what it calibrates on, and what it refuses."""

import collections
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparsetensor as st
from tests.processes import ROOT
from tests.pruning.models import tiny
from tests.reference import assert_same_state

transformers = pytest.importorskip("transformers")

from sparsetensor.integrations.huggingface import from_pretrained, generate_calibration  # noqa: E402
from sparsetensor.integrations.huggingface.language_models import LanguageModel  # noqa: E402
from tests.cli.tiny_folders import TEXT, save_folder, tiny_model, tiny_tokenizer  # noqa: E402


def text_rows(count, text=TEXT):
    ids = torch.tensor(tiny_tokenizer()(text, add_special_tokens=False).input_ids[: 15 * count]).view(-1, 15)
    return torch.cat([torch.ones(count, 1, dtype=torch.int64), ids], 1)


@pytest.mark.parametrize(
    ("options", "given", "mix"),
    [
        ([], 0, "2 of the model's own conversations, 2 of the model's own documents"),
        (["--text", "text.txt"], 1, "1 from text.txt, 1 of the model's own conversations, 2 of"),
        (["--text", "text.txt", "--own-text", "0"], 4, "4 from text.txt\n"),
    ],
)
def test_it_writes_what_the_calls_give_on_the_printed_mix(prune, source, capsys, options, given, mix):
    assert prune(*options, "--sparsity", "2:4", "--exclude", "o_proj", "--seed", "3") == 0
    printed = capsys.readouterr()
    assert f"calibrating on 4 rows of 16 tokens: {mix}" in printed.err
    assert ("text.txt, held out" in printed.out) == bool(given) and "KL divergence" in printed.out
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    batches = [{"input_ids": text_rows(8 * given)[::8]}] if given else []
    batches += generate_calibration(model, tiny_tokenizer(), 4 - given, 16, 3) if given < 4 else []
    assert_same_state(from_pretrained("packed"), st.prune(model, "2:4", batches, tune=1, exclude="o_proj"))


def test_each_text_contributes_and_the_model_makes_up_for_short_ones(prune, capsys):
    Path("short.txt").write_text(tiny_tokenizer().decode(text_rows(1)[0, 1:]), encoding="utf-8")
    assert prune("--text", "text.txt", "--text", "short.txt", "--own-text", "0") == 0
    assert "3 from text.txt, 1 from short.txt\n" in capsys.readouterr().err
    assert prune("--text", "short.txt", "--own-text", "25%", "--eval-text", "text.txt", folder="other") == 0
    printed = capsys.readouterr()
    assert "1 from short.txt, 1 of the model's own conversations, 2 of" in printed.err
    assert re.search(r"^text\.txt +30 ", printed.out, re.MULTILINE)


def test_text_as_windows_saves_it_gives_the_same_model(prune, tmp_path):
    assert prune("--text", "text.txt", "--dtype", "float32") == 0
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert prune("--text", "text.txt", "--dtype", "fp32", "--offload", folder="other") == 0
    assert_same_state(from_pretrained("packed"), from_pretrained("other"))
    assert from_pretrained("packed").dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--text", "text.txt", "--own-text", "0", "--rows", "1000"], r"fills \d\d\d of the 1,000 rows"),
        (["--own-text", "0"], "fills 0 of the 4 rows. Give more with --text"),
        (["--text", "text.txt", "--text", "other.txt", "--rows", "1"], "--rows must be at least 2"),
        (["--eval-text", "empty.txt"], "'empty.txt': it is not usable text"),
        (["--eval-text", "missing.txt"], "'missing.txt': there is no such file"),
        (["--context", "65"], "takes at most 24"),
        (["--tune", "-1"], "number of epochs"),
        (["--seed", "-1"], "--seed must be"),
        (["--device", "abacus"], "device 'abacus' cannot be used"),
        (["--sparsity", "2:4", "--budget", "owl"], "does not allow"),
    ],
)
def test_wrong_options_are_refused_before_the_weights_are_read(
    prune, options, message, tmp_path, capsys, monkeypatch
):
    (tmp_path / "empty.txt").touch()
    monkeypatch.setattr(LanguageModel, "load", None)
    assert prune(*options) == 1
    assert re.search(message, capsys.readouterr().err)
    assert {path.suffix for path in tmp_path.iterdir()} == {".txt"}


@pytest.fixture
def assert_refused(prune, tmp_path, capsys):
    def assert_refused(message, *options, **places):
        capsys.readouterr()
        assert prune(*options, **places) == 1
        printed = capsys.readouterr().err
        assert message in printed and "calibrating" not in printed
        assert not (tmp_path / "packed").exists() and not list(tmp_path.glob(".*"))

    return assert_refused


def test_a_wrong_destination(assert_refused, source):
    assert_refused("holds a model already", folder=str(source))
    assert_refused("its folder does not exist", folder="no/such")
    assert_refused("a file has that name", folder="text.txt")
    Path("notes").mkdir()
    Path("notes/tokenizer.json").write_text("mine")
    assert_refused("holds 'tokenizer.json' already", folder="notes")


def test_a_wrong_model(assert_refused, source):
    assert_refused("there is no folder './nowhere'", model="./nowhere")
    assert_refused("cannot load '.'", model=".")
    assert_refused("exclude names 'mlp.up', which the model lacks", "--exclude", "mlp.up")
    assert_refused("not a multiple of 5", "--sparsity", "2:5")
    shutil.copytree(source, "other")
    tiny("bert").save_pretrained("other")
    assert_refused("is a BertForSequenceClassification", model="other")
    tiny("llama").save_pretrained("other")
    assert_refused("tokens that its embedding lacks", model="other")
    tiny("llama", num_hidden_layers=3).config.save_pretrained("other")
    assert_refused("lacks the weights 'model.layers.2.", model="other")


def cut_a_shard_short(folder):
    (folder / "model.safetensors").unlink()
    tiny_model("llama").save_pretrained(folder, max_shard_size="20kB")
    shard = next(folder.glob("model-00002-*"))
    shard.write_bytes(shard.read_bytes()[:-100])


def call_it_quantized(folder):
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "awq"}
    }
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "holds an adapter: merge it"),
        (cut_a_shard_short, "safetensors': it is cut short"),
        (call_it_quantized, "is quantized"),
    ],
)
def test_a_faulty_source_is_named(assert_refused, source, damage, message):
    damage(shutil.copytree(source, Path("other")))
    assert_refused(message, "--text", "text.txt", model="other")


def test_a_tokenizer_that_transformers_makes_up_is_none(assert_refused):
    tiny_model("gpt2").save_pretrained("other")
    assert_refused("'other' has no tokenizer", "--text", "text.txt", model="other")


def test_the_room_for_embeddings_masks_and_other_files_is_checked_first(prune, assert_refused, monkeypatch):
    from sparsetensor.cli import destination, pruning_run

    save_folder(tiny_model("llama", hidden_size=256, num_hidden_layers=3), "other")
    Path("other/figure.png").write_bytes(bytes(50_000))
    peaks, finish = [], destination.Destination.finish

    def measuring(self):
        peaks.append(sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file()))
        finish(self)

    monkeypatch.setattr(destination.Destination, "finish", measuring)
    assert prune(model="other", folder="first") == 0
    # Without its spare room, the estimate lacks only the headers and the config.
    monkeypatch.setattr(pruning_run, "_SPARE_BYTES", 0)
    usage = collections.namedtuple("Usage", "total free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(10**9, peaks[0] - 25_000))
    assert_refused("and the disk has", model="other")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(10**9, peaks[0]))
    assert prune(model="other") == 0


@pytest.mark.slow
def test_a_closed_pipe_gives_a_folder_or_a_failure(prune_arguments):
    command = [sys.executable, "-m", "sparsetensor", *prune_arguments(folder=str(Path("packed").absolute()))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=ROOT) as process:
        process.stdout.close()
    assert process.returncode != 0 or Path("packed/config.json").exists()


@pytest.mark.parametrize("sparsity", ["50", "4:2", "1", "half"])
def test_a_wrong_sparsity(prune, sparsity, capsys):
    with pytest.raises(SystemExit):
        prune("--sparsity", sparsity)
    assert "argument --sparsity" in capsys.readouterr().err
