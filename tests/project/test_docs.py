"""The manual: its snippets run, its links lead somewhere, and it has every public name.

A page's `python` blocks are one script. A `py` block is a fragment, and is given the names that it takes for
granted.
"""

import inspect
import re

import lightning
import pytest
import torch
from transformers import Trainer, TrainingArguments

import sparsetensor as st
from sparsetensor import cli
from tests.integrations import test_lightning
from tests.integrations.language_models import DATA, language_model
from tests.optim.test_on_values import eight_bit_adamw
from tests.processes import ROOT, run_ranks
from tests.project.fragments import run_fragments

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
FOR_TRAINERS = ["docs/huggingface.md", "docs/pruning.md"]
pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_script_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})
    assert "bytes a parameter" in capsys.readouterr().out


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
    fragments = [fragment for page in PAGES if page not in FOR_TRAINERS for fragment in blocks(page, "py")]
    assert len(fragments) >= 8
    run_ranks(run_fragments, fragments, tmp_path)


def test_planner_commands_run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/planner.md").read_text()
    assert cli.main(re.search(r"^sparsetensor (plan .*)", page, re.MULTILINE)[1].split()) == 0
    assert capsys.readouterr().out in page


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    manual = "".join((ROOT / page).read_text() for page in PAGES)
    for module in (st, st.distributed, st.optim, st.pipeline, st.pruning):
        for name in module.__all__:
            assert re.search(rf"[`.]{name}\b", reference), name
            if not inspect.ismodule(thing := getattr(module, name)) and name[-5:] not in ("Error", "rning"):
                for argument in inspect.signature(thing).parameters.keys() - {"args", "kwargs", "bucket"}:
                    assert re.search(rf"`[^`\n]*\b{argument}\b", manual), (name, argument)


def test_links_between_pages_lead_somewhere():
    for page in map(ROOT.joinpath, PAGES):
        for path, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], (
                    page,
                    anchor,
                )


def test_the_paths_and_names_on_one_weights_way_exist():
    way = (ROOT / "docs/architecture.md").read_text().split("\n## ")[1]
    places = re.findall(r"`([\w.]+)` \(`([\w/]+\.py)`", way)
    assert len(places) > 12
    for name, path in places:
        source = (ROOT / "sparsetensor" / path).read_text()
        assert re.search(rf"(def|class) {name.rpartition('.')[2]}\b", source), (name, path)
