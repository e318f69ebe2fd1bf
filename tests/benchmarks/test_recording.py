"""`--record` takes a run's tables into a machine's file and the manual, here in a copy of the repository."""

import os
import shutil
import subprocess
import sys
from functools import partial

import pytest

from benchmarks import (
    environment,
    finetune,
    language_models,
    layers,
    links,
    llama,
    manual,
    results,
    steps,
    workloads,
)
from benchmarks.masks import images
from benchmarks.masks.training import Evaluation, Outcome
from benchmarks.network import LINKS, Measurement
from benchmarks.real import inference, linear_layers, models, training
from benchmarks.results import MACHINES, ROOT
from benchmarks.run import Run, command_line
from benchmarks.table import Table, markdown
from benchmarks.timing import DEVICE, Timing
from tests.integrations.language_models import language_model

TINY = Table("tiny", "A title", [{"Size": 16, "Dense": Timing([7.0, 7.0])}])


def git(root, *arguments):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *settings, *arguments], cwd=root, text=True).strip()


def commit(root):
    git(root, "add", "--all")
    git(root, "commit", "--quiet", "--message=A state")
    return git(root, "rev-parse", "--short", "HEAD")


@pytest.fixture
def clone(tmp_path):
    """A repository with the manual and the benchmarks, in which no machine is of this one's kind."""
    root = tmp_path / "clone"
    for folder in ("benchmarks", "docs"):
        shutil.copytree(
            ROOT / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__", "results", "plots")
        )
    for name in ("README.md", ".gitignore"):
        shutil.copy(ROOT / name, root)
    for stem, machine in results.recorded(root).items():
        machine["hardware"]["cpu"] = "another CPU"
        results.write(root / MACHINES / f"{stem}.json", machine)
    git(root, "init", "--quiet")
    commit(root)
    return root


def start(root, *options):
    parser = command_line("benchmarks", "")
    parser.add_argument("--learning-rate", type=float, default=1.0)
    return Run("results", parser, parser.parse_args(["--out", str(root.parent / "out"), *options]), root)


def pose_as(root, stem, **facts):
    """Give a machine's file this machine's hardware, but for `facts`, and return the new commit."""
    machine = results.recorded(root)[stem] | {"hardware": environment.hardware() | facts}
    results.write(root / MACHINES / f"{stem}.json", machine)
    return commit(root)


def test_recording_replaces_only_the_measured_section(clone):
    head = pose_as(clone, "epyc-avx2", vector_path=None)
    before = results.recorded(clone)["epyc-avx2"]
    run = start(clone, "--record", "epyc-avx2", "--learning-rate", "2")
    run.add("masks.tickets", [Table("perplexity", "A title", [{"Run": "the new run"}])], only="text")
    run.add("masks.images", [])
    section = results.read(clone.parent / "out/results.json")["sections"]["masks.tickets"]
    assert (section["command"], section["commit"]) == (
        "python -m benchmarks --learning-rate 2.0 --only text",
        head,
    )
    assert results.recorded(clone)["epyc-avx2"] == before | {
        "sections": before["sections"] | {"masks.tickets": section}
    }
    page = (clone / "docs/results.md").read_text(encoding="utf-8")
    assert "| the new run |" in page and "| averaged Early-Bird" not in page and f"commit {head}" in page


def test_a_new_machine_stands_beside_the_others(clone):
    start(clone, "--record", "new").add("layers", [TINY])
    page = (clone / "benchmarks/FIGURES.md").read_text(encoding="utf-8")
    assert "| new | 16 | 7,000 ms ±0% |" in page and "| Ice Lake Xeon | 16 |" in page and "new.json" in page


def test_a_run_that_does_not_record_changes_nothing_and_names_no_commit_of_a_changed_tree(clone):
    (clone / "new.py").touch()
    start(clone).add("layers", [TINY])
    assert git(clone, "status", "--porcelain") == "?? new.py"
    assert results.read(clone.parent / "out/results.json")["sections"]["layers"]["commit"] is None


def test_what_would_make_a_file_untrue_is_refused_before_measuring(clone, capsys):
    def refusal(machine):
        with pytest.raises(SystemExit):
            start(clone, "--record", machine)
        return capsys.readouterr().err

    assert "'another CPU' there" in refusal("xeon-ice-lake")
    assert "not a machine's name" in refusal("../elsewhere")
    pose_as(clone, "epyc-zen4", cores=1000)
    assert "cores is" in refusal("epyc-zen4")
    pose_as(clone, "epyc-zen4")
    assert "use --record epyc-zen4" in refusal("new")
    (clone / "README.md").write_text("changed")
    assert "commit or stash" in refusal("epyc-zen4")
    shutil.rmtree(clone / ".git")
    assert "commit or stash" in refusal("epyc-zen4")


def tiny_published(published, dtype):
    """Stand in for a download with a tiny model of the same kind."""
    import transformers

    if published.task == "language":
        return language_model("llama", dtype=dtype)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    if published.task == "text":
        return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=64, **sizes)).to(
            dtype
        )
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)).to(dtype)


def live_sections(monkeypatch):
    """Return the real tables of the sections that the README draws on, for tiny models and made-up times."""
    for module in (layers, llama, steps, training, inference, linear_layers):
        monkeypatch.setattr(
            module, "compare", lambda calls, rounds: {name: Timing([7.0, 7.0]) for name in calls}
        )
    for module in (llama, steps):
        monkeypatch.setattr(module, "peak_megabytes", lambda build: 7.0)
    for key, value in {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1}.items():
        monkeypatch.setitem(language_models.LLAMA_150M, key, value)
    tiny = partial(workloads.gpt, blocks=1, width=16, heads=2)
    monkeypatch.setattr(steps, "WORKLOADS", dict.fromkeys(workloads.WORKLOADS, tiny))
    monkeypatch.setattr(steps, "gpt", tiny)
    monkeypatch.setattr(steps, "gpt2", lambda length: tiny())
    monkeypatch.setattr(steps, "autocast_is_usable", lambda device: True)
    monkeypatch.setattr(layers, "SIZES", (128,))
    monkeypatch.setattr(models.Published, "load", tiny_published)
    monkeypatch.setattr(linear_layers, "SHAPES", [(64, 32)])
    measured = {link: [dict.fromkeys(links.Exchange, Measurement(7.0, 7))] * 2 for link in LINKS}
    outcomes = [[Outcome(*case, [Evaluation(7, 7.0, 7.0)], ticket_step=None)] for case in images.CASES]
    return {
        "layers": layers.measure(),
        "llama": llama.measure(),
        "steps": steps.measure(),
        "real.training": training.measure(),
        "real.bfloat16": training.measure_bfloat16(),
        "real.encoders": inference.measure_encoders(),
        "real.generation": inference.measure_generation(),
        "real.layers": linear_layers.measure(),
        "links": links.tables(measured),
        "masks.images": images.tables(outcomes),
    }


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the recorded tables have the columns of a CPU")
def test_live_tables_have_the_recorded_columns_and_fill_the_pages(clone, monkeypatch):
    machines, run = results.recorded(clone), start(clone)
    for name, tables in live_sections(monkeypatch).items():
        run.add(name, tables)
    for name, live in results.read(clone.parent / "out/results.json")["sections"].items():
        for machine in (machine for machine in machines.values() if name in machine["sections"]):
            for table, recorded in machine["sections"][name]["tables"].items():
                columns = {column for row in recorded["rows"] for column in row} - {"sparseprop"}
                assert columns <= {column for row in live["tables"][table]["rows"] for column in row}
            machine["sections"][name] = live
    readme = manual.filled((clone / "README.md").read_text(encoding="utf-8"), machines)
    assert "| BERT-base | 1.00 | 1.00 | 1.00 | 1.00 |" in readme
    assert "a step is 1.00 times as fast" in readme
    assert manual.NOT_MEASURED not in manual.filled((clone / "docs/results.md").read_text("utf-8"), machines)


@pytest.mark.slow
def test_the_command_records_a_real_section(clone):
    command = [sys.executable, "-m", "benchmarks", "--only", "selection", "--record", "new"]
    subprocess.run(command, cwd=clone, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=600)
    machines = results.recorded(clone)
    assert machines["new"] == results.read(clone / "benchmarks/results/results.json")
    sections = [one["sections"]["selection"] for one in machines.values() if "selection" in one["sections"]]
    headings = [[list(row) for row in section["tables"]["selection"]["rows"]] for section in sections]
    assert len(headings) > 1 and all(one == headings[0] for one in headings)
    assert "| new | normal |" in (clone / "benchmarks/FIGURES.md").read_text(encoding="utf-8")
    assert not manual.regenerate(clone)


def test_the_fine_tuning_examples_table_is_read_from_its_output():
    output = "{'loss': 3}\n\n80% sparse, 100 steps  dense prune magnitude wanda snip gradual\n"
    output += "time per step (s)   3.64  47315  4e+16  1  2  3\n"
    heading, _, row = markdown(finetune.table_from(output).stored()["rows"]).splitlines()
    assert heading == "| 80% sparse, 100 steps | dense | prune | magnitude | wanda | snip | gradual |"
    assert row == "| time per step (s) | 3.64 | 47,315 | 4e+16 | 1 | 2 | 3 |"
