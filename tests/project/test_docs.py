"""The manual: its scripts run and print what it shows, its links work, and it has every public name.

A page's `python` blocks are one script, and its `text` block is what the first of them prints. A `py` block
is a fragment, and is given the names that it takes for granted.
"""

import ast
import inspect
import re
import subprocess

import lightning
import pytest
import torch
from transformers import Trainer, TrainingArguments

import sparsetensor as st
from sparsetensor import cli
from tests.cli.tiny_folders import save_folder, tiny_model
from tests.distributed.test_fsdp import run_sharded
from tests.integrations import test_lightning
from tests.integrations.language_models import DATA, language_model
from tests.integrations.test_large_jobs import run_recipe
from tests.optim.test_on_values import eight_bit_adamw
from tests.processes import ROOT, TORCHRUN, run_ranks
from tests.project.fragments import run_fragments

PAGES = ["README.md", *sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))]
FOR_TRAINERS = ["docs/guides/train.md", "docs/guides/fine-tune.md"]
FOR_SHARDED_TRAINERS = "docs/reference/trainers.md"
FOR_RANKS = "docs/guides/several-gpus.md"
pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def without_figures(text):
    """Return the words of the text. Its figures differ between machines and models."""
    return re.findall("[A-Za-z]+", re.sub(r"\b[kMG]?B\b", "", text))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != FOR_RANKS])
def test_a_pages_script_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tiny_model("llama", max_position_embeddings=128)
    save_folder(model, tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")  # A folder hides the hub's model.
    if page == "docs/guides/fine-tune.md":
        save_folder(st.sparsify(model, st.pruning.magnitude(model, 0.5)), tmp_path / "dense")
        assert cli.main(["pack", "dense", "packed-folder"]) == 0
    exec("\n".join(blocks(page, "python")), {})
    printed = " ".join(without_figures(capsys.readouterr().out))
    for shown in blocks(page, "text"):
        shown = shown.partition("The capital")[0]  # The tiny model writes other words.
        assert " ".join(without_figures(shown)) in printed


def test_the_script_for_ranks_prints_what_is_shown(tmp_path):
    (script,), (shown,) = blocks(FOR_RANKS, "python"), blocks(FOR_RANKS, "text")
    (tmp_path / "train.py").write_text(script)
    done = subprocess.run([*TORCHRUN, "train.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == shown.splitlines()[-1]


def test_the_troubleshooting_page_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("sparsetensor/**/*.py"))
    strings = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    quoted = re.findall(r'^\| "(.*?)" \|', (ROOT / "docs/reference/troubleshooting.md").read_text(), re.M)
    assert quoted and not [words for words in quoted if not any(words in str(text) for text in strings)]


@pytest.mark.filterwarnings("ignore:training ends at step")
def test_fragments_for_trainers_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    eight_bit_adamw("bitsandbytes.optim")
    saved = language_model("llama", dtype=torch.float32)
    st.sparsify(saved, st.pruning.magnitude(saved, 0.8)).save_pretrained("dense")
    assert cli.main(["pack", "dense", "packed-folder"]) == 0
    for number, fragment in enumerate(fragment for page in FOR_TRAINERS for fragment in blocks(page, "py")):
        names = {"st": st, "lightning": lightning, "Trainer": Trainer}
        names.update(loader=test_lightning.LOADER, data=DATA)
        names.update(model=language_model("gpt2"), module=test_lightning.Module())
        exec(fragment, names, own := {"arguments": TrainingArguments(f"run-{number}", max_steps=2)})
        weights = [*own.get("model", names["model"]).parameters(), *names["module"].parameters()]
        assert any(isinstance(weight, st.SparseTensor) for weight in weights)
        assert "pruner" not in own or own["pruner"].steps > 0


def test_fragments_for_ranks_run(tmp_path):
    pages = [page for page in PAGES if page not in (*FOR_TRAINERS, FOR_SHARDED_TRAINERS)]
    fragments = [fragment for page in pages for fragment in blocks(page, "py")]
    assert len(fragments) >= 8
    run_ranks(run_fragments, fragments, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("library", range(3), ids=["Trainer", "accelerate", "Lightning"])
def test_the_recipes_for_sharded_trainers_run(library, tmp_path):
    shared, *recipes = blocks(FOR_SHARDED_TRAINERS, "py")
    run_sharded(run_recipe, shared.replace("start=100, every=20", "every=1") + recipes[library], tmp_path)


def test_planner_commands_run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/reference/planner.md").read_text()
    assert cli.main(re.search(r"^sparsetensor (plan .*)", page, re.MULTILINE)[1].split()) == 0
    assert capsys.readouterr().out in page


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/reference/api.md").read_text()
    manual = "".join((ROOT / page).read_text() for page in PAGES)
    for module in (st, st.deltas, st.distributed, st.optim, st.pipeline, st.pruning):
        for name in module.__all__:
            assert re.search(rf"[`.]{name}\b", reference), name
            if not inspect.ismodule(thing := getattr(module, name)) and name[-5:] not in ("Error", "rning"):
                for argument in inspect.signature(thing).parameters.keys() - {"args", "kwargs", "bucket"}:
                    assert re.search(rf"`[^`\n]*\b{argument}\b", manual), (name, argument)


def test_links_between_pages_lead_somewhere():
    for page in map(
        ROOT.joinpath, [*PAGES, "CONTRIBUTING.md", "benchmarks/README.md", "benchmarks/FIGURES.md"]
    ):
        for path, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], (
                    page,
                    anchor,
                )


def test_the_names_on_the_architecture_page_exist():
    way = (ROOT / "docs/architecture.md").read_text()
    places = re.findall(r"`([\w.]+)` \(`([\w/]+\.py)`", way)
    assert places
    for name, path in places:
        source = (ROOT / "sparsetensor" / path).read_text()
        assert re.search(rf"(def|class) {name.rpartition('.')[2]}\b", source), (name, path)
