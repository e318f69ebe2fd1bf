"""`sparsetensor prune`, on a tiny language model with a tokenizer of its own."""

import collections
import json
import math
import re
import shutil
from pydoc_data.topics import topics

import pytest
import torch

import sparsetensor as st
from sparsetensor.cli import main
from sparsetensor.cli import prune as command
from tests.pruning.models import tiny
from tests.reference import assert_same_state

transformers = pytest.importorskip("transformers")
TEXT = topics["specialnames"][:6000]
SMALL = ["--rows", "4", "--context", "16", "--tune", "1"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tokenizers = pytest.importorskip("tokenizers")
    folder, tokenizer = tmp_path_factory.mktemp("dense"), tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=200, show_progress=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model = tiny("llama", vocab_size=200, max_position_embeddings=64, tie_word_embeddings=True)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": [3, 4]}')
    return folder


@pytest.fixture
def run(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def run(*options, model=source, folder="packed"):
        return main(
            ["prune", str(model), folder, "--sparsity", "50%", "--text", "text.txt", *SMALL, *options]
        )

    return run


def loaded(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return st.load(transformers.AutoModelForCausalLM.from_config(config), folder).eval()


def test_it_writes_what_the_call_gives_and_measures_it(run, source, tmp_path, capsys):
    (tmp_path / "test.txt").write_text(TEXT[3000:], encoding="utf-8")
    assert run("--eval-text", "test.txt", "--eval-rows", "3", "--sparsity", "2:4", "--exclude", "o_proj") == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("packed")
    rows, test_rows = (
        torch.tensor(tokenizer(text).input_ids[:64]).view(4, 16) for text in (TEXT, TEXT[3000:])
    )
    model, printed = transformers.AutoModelForCausalLM.from_pretrained(source), capsys.readouterr().out

    def assert_printed(name):
        perplexity, kilobytes, speed = re.search(rf"{name} +(\S+) +(\S+) kB +(\S+)", printed).groups()
        assert float(kilobytes) == pytest.approx(st.summary(model).packed_bytes / 1e3, abs=0.05)
        with torch.no_grad():
            expected = math.exp(model(test_rows[:3], labels=test_rows[:3]).loss)
        assert float(perplexity) == pytest.approx(expected, rel=5e-4) and float(speed) > 0

    assert_printed("dense")
    st.prune(model, "2:4", [rows], tune=1, exclude="o_proj", progress=False)
    assert_printed("pruned")
    assert_same_state(loaded("packed"), model)
    assert json.loads((tmp_path / "packed/generation_config.json").read_text())["eos_token_id"] == [3, 4]
    assert main(["unpack", "packed", "plain"]) == 0
    assert_same_state(transformers.AutoModelForCausalLM.from_pretrained("plain"), st.densify(model))
    assert run(model="packed", folder="again") == 1 and "is packed already" in capsys.readouterr().err


def test_text_as_windows_saves_it_gives_the_same_model(run, tmp_path):
    assert run("--dtype", "float32") == 0
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert run("--dtype", "fp32", "--offload", folder="other") == 0
    assert_same_state(loaded("packed"), loaded("other"))
    assert loaded("packed").dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--rows", "1000"],
            r"has 2,\d+ tokens, and 1000 x 16 takes 16,000, .* about \d\d,\d00 char.*--rows 1\d\d",
        ),
        (["--eval-text", "empty.txt"], "'empty.txt' has 0 tokens, and 1 x 16 takes 16"),
        (["--eval-text", "missing.txt"], "No such file"),
        (["--text", "latin.txt"], "'latin.txt' is not UTF-8"),
        (["--context", "65"], "takes at most 64"),
        (["--tune", "-1"], "number of epochs"),
        (["--device", "abacus"], "device 'abacus' cannot be used"),
        (["--sparsity", "2:4", "--budget", "owl"], "does not allow"),
    ],
)
def test_wrong_options_are_refused_before_the_weights_are_read(
    run, options, message, tmp_path, capsys, monkeypatch
):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "latin.txt").write_text("caf\xe9", encoding="latin-1")
    monkeypatch.setattr(command, "_load", None)
    assert run(*options) == 1
    assert re.search(message, capsys.readouterr().err)
    assert {path.suffix for path in tmp_path.iterdir()} == {".txt"}


def test_a_wrong_destination_or_model(run, source, tmp_path, capsys, monkeypatch):
    def assert_refused(message, *options, **places):
        assert run(*options, **places) == 1 and message in capsys.readouterr().err
        assert not (tmp_path / "packed").exists() and not list(tmp_path.glob(".*"))

    assert_refused("is no empty folder", folder=str(source))
    assert_refused("its folder does not exist", folder="no/such")
    assert_refused("there is no folder './nowhere'", model="./nowhere")
    assert_refused("cannot load '.'", model=".")
    assert_refused("exclude names 'mlp.up', which the model lacks", "--exclude", "mlp.up")
    shutil.copytree(source, "other")
    tiny("bert").save_pretrained("other")
    assert_refused("is a BertForSequenceClassification", model="other")
    tiny("llama").save_pretrained("other")
    assert_refused("tokens that its embedding lacks", model="other")
    tiny("llama", num_hidden_layers=3).config.save_pretrained("other")
    assert_refused("lacks the weights 'model.layers.2.", model="other")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(1000))
    assert_refused("the disk has 1.0 kB free")


@pytest.mark.parametrize("sparsity", ["50", "4:2", "1", "half"])
def test_a_wrong_sparsity(run, sparsity, capsys):
    with pytest.raises(SystemExit):
        run("--sparsity", sparsity)
    assert "argument --sparsity" in capsys.readouterr().err
