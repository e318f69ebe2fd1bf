"""`sparsetensor distill`, on a tiny model."""

import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sparsetensor.cli import main
from tests.processes import launch

pytest.importorskip("transformers")

import sparsetensor as st
from sparsetensor.cli import distillation_run, training_text
from sparsetensor.distillation import loop
from sparsetensor.integrations.huggingface import from_pretrained, save_pretrained
from tests.cli.tiny_folders import TEXT, save_folder, tiny_model, tiny_tokenizer
from tests.distillation.test_distill import press_ctrl_c


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("models"), tiny_model("llama", initializer_range=0.2)
    save_folder(model, root / "dense")
    st.sparsify(model, st.pruning.magnitude(model, 0.5, budget="uniform", include="*_proj"))
    for name, dtype in {"packed": torch.bfloat16, "half": torch.float16}.items():
        save_pretrained(model.to(dtype), root / name)
        tiny_tokenizer().save_pretrained(root / name)
    (root / "packed" / "README.md").write_text("a model card")
    (root / "text.txt").write_text(TEXT, encoding="utf-8")
    return root


@pytest.fixture
def arguments(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(*options, model="packed", folder="new"):
        small = [
            "--teacher",
            str(folders / "dense"),
            "--context",
            "16",
            "--batch-size",
            "4",
            "--device",
            "cpu",
        ]
        return ["distill", str(folders / model), str(tmp_path / folder), *small, *map(str, options)]

    return make


def files_in(folder):
    return {path.name: path.is_dir() or path.read_bytes() for path in Path(folder).iterdir()}


def test_it_lowers_the_divergence_and_continues_exactly_after_ctrl_c(arguments, folders, monkeypatch, capsys):
    options = ["--tokens", "2560", "--text", folders / "text.txt"]
    assert main(arguments(*options, folder="unbroken")) == 0
    printed = capsys.readouterr()
    assert (
        re.search(r"42 from .*text.txt, 126 that the teacher wrote", printed.err)
        and "step 40:" in printed.err
    )
    assert "text.txt, held out" in printed.out and "KL divergence" in printed.out
    assert files_in("unbroken").keys() == files_in(folders / "packed").keys()
    divergences = []
    for folder in (folders / "packed", "unbroken"):
        assert (
            main(["eval", str(folder), "--dense", str(folders / "dense"), "--context", "16", "--json"]) == 0
        )
        divergences.append(
            json.loads(capsys.readouterr().out)["texts"]["the model's documents"]["kl_divergence"]
        )
    assert divergences[1] < 0.9 * divergences[0]

    press_ctrl_c(monkeypatch, 15)
    assert main(arguments(*options)) == 130 and "the same command continues" in capsys.readouterr().err
    assert main(arguments(*options, "--seed", 1)) == 1 and "--seed was 0" in capsys.readouterr().err
    monkeypatch.setattr(training_text, "sample_rows", None)
    assert main(arguments(*options)) == 0 and "continuing from step 15" in capsys.readouterr().err
    assert files_in("new") == files_in("unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(("model", "sparsity", "kept"), [("half", "70%", 0.3), ("dense", "2:4", 0.5)])
def test_minutes_and_a_sparsity(arguments, monkeypatch, model, sparsity, kept):
    # Each reading advances this clock, so that the number of steps does not depend on the machine's load.
    clock = SimpleNamespace(monotonic=itertools.count(step=0.02).__next__)
    for module in (training_text, distillation_run, loop):
        monkeypatch.setattr(module, "time", clock)
    assert main(arguments("--minutes", "4s", "--sparsity", sparsity, model=model)) == 0
    weight = from_pretrained("new").model.layers[0].mlp.up_proj.weight
    assert weight.nnz / weight.numel() == pytest.approx(kept, abs=0.01)
    assert weight.dtype is (torch.float16 if model == "half" else torch.bfloat16)


@pytest.mark.parametrize(
    ("generating", "with_text", "rows"),
    # In 600 s, with 2 s to train on a row. In the last case, generating stops after three quarters of them.
    [(1, False, 600 / 3), (1, True, 600 / (0.75 + 2)), (4, False, 600 / 6), (10, False, 450 / 10)],
)
def test_minutes_are_divided_so_that_each_row_is_trained_on_once(
    arguments, folders, monkeypatch, generating, with_text, rows
):
    clock, given, sample_rows = [0], {}, training_text.sample_rows

    def slow_sampling(*arguments, **options):
        sampled = sample_rows(*arguments, **options)
        clock[0] += generating * len(sampled.ids)
        return sampled

    def record(student, teacher, batches, held_out, minutes, **options):
        given.update(rows=sum(len(batch["input_ids"]) for batch in batches + held_out), minutes=minutes)
        raise KeyboardInterrupt

    for module in (training_text, distillation_run):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(training_text, "sample_rows", slow_sampling)
    monkeypatch.setattr(training_text.TrainingText, "_training_time", lambda *_: 2)
    monkeypatch.setattr(distillation_run, "distill", record)
    for _ in range(2):  # A run that is continued generates nothing more.
        assert main(arguments("--minutes", 10, *["--text", folders / "text.txt"] * with_text)) == 130
        assert given["rows"] == pytest.approx(rows, abs=5)
        assert given["minutes"] == pytest.approx(10 - clock[0] / 60)


@pytest.mark.slow
def test_under_torchrun(arguments):
    done = launch("torch", 2, "-m", "sparsetensor", *arguments("--tokens", 1280), timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("KL divergence") == done.stderr.count("step 20:") == 1
    assert "unfinished-distillation" not in files_in("new")


def test_what_cannot_work_is_refused_and_leaves_nothing(arguments, folders, capsys):
    other = save_folder(tiny_model("llama", vocab_size=320), Path("other"))
    for options, places, words in [
        ([], {"model": "dense"}, "run sparsetensor prune first"),
        ([], {"model": "none"}, "there is no folder"),
        ([], {"folder": folders / "packed"}, "holds a model already"),
        (["--teacher", other], {}, "vocabularies"),
        (["--own-text", 0], {}, "give a --text"),
        (["--text", "./none.txt"], {}, "none.txt"),
        (["--lr", "nan"], {}, "--lr must be"),
        (["--sparsity", 0.3], {}, "cannot lower it"),
        (["--sparsity", "2:5"], {}, "not a multiple of 5"),
    ]:
        assert (
            main(arguments("--tokens", 100, *options, **places)) == 1 and words in capsys.readouterr().err
        ), words
        assert not Path("new").exists()
    for options in ([], ["--tokens", 5, "--minutes", 5], ["--minutes", 0]):
        with pytest.raises(SystemExit):
            main(arguments(*options))
