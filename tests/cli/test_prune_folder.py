"""`sparsetensor prune` writes the whole model, of any family."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparsetensor.cli import main

transformers = pytest.importorskip("transformers")

from sparsetensor.integrations.huggingface import conversions  # noqa: E402
from tests.cli.model_types import assert_pruned_rightly, outcome_of, run_command  # noqa: E402
from tests.cli.tiny_folders import save_folder, tiny_model  # noqa: E402


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["rwkv", "gemma3n_text", "gemma4_text", "jetmoe", "xlm", "zamba2", "exaone", "mpt", "blt"]
)
def test_a_family_is_pruned_rightly(kind):
    assert outcome_of(kind) == ("pruned", "")


def test_experts_that_cannot_be_watched_are_refused_by_name():
    outcome, reason = outcome_of("dbrx")
    assert outcome == "refused" and "'transformer.blocks.0.ffn.experts.mlp.w1'" in reason


def test_the_saved_class_keeps_its_vision_tower(tmp_path):
    model = tiny_model("qwen3_5", transformers.Qwen3_5ForConditionalGeneration)
    source = save_folder(model, tmp_path / "dense")
    status, printed, pruned = run_command(source, tmp_path / "packed")
    assert status == 0 and type(pruned) is type(model)
    assert any("visual" in name for name in load_file(source / "model.safetensors"))
    assert_pruned_rightly(source, tmp_path / "packed", pruned, printed)


def test_tensors_that_the_class_does_not_load_and_all_other_files_go_along(prune, source, capsys):
    dense = shutil.copytree(source, Path("dense"))
    tensors = load_file(dense / "model.safetensors")
    kept = {
        "model.layers.3.eh_proj.weight": torch.randn(32, 64).bfloat16(),
        "model.norm.weight": torch.rand(32),
    }
    save_file(tensors | kept, dense / "model.safetensors", {"format": "pt"})
    (dense / "docs").mkdir()
    for name in (
        "LICENSE",
        "processor_config.json",
        "preprocessor_config.json",
        "docs/card.md",
        "model.onnx",
    ):
        (dense / name).write_text("{}")
    assert prune(model="dense", folder="dense/packed") == 0
    assert "left out 'model.onnx': another format" in capsys.readouterr().err
    assert main(["unpack", "dense/packed", "plain"]) == 0
    shutil.rmtree("dense/packed")
    unpacked = load_file("plain/model.safetensors")
    assert unpacked.keys() == (tensors | kept).keys()
    assert all(torch.equal(unpacked[name], tensor) for name, tensor in kept.items())
    names = {path.relative_to(dense) for path in dense.rglob("*")} - {Path("model.onnx")}
    assert {path.relative_to("plain") for path in Path("plain").rglob("*")} == names
    for name in names - set(map(Path, ["docs", "config.json", "model.safetensors"])):
        assert ("plain" / name).read_bytes() == (dense / name).read_bytes()
    assert prune(model="plain", folder="again") == 0
    assert prune(model="again", folder="more") == 1 and "is packed already" in capsys.readouterr().err


def test_a_folder_that_computes_something_else_is_not_published(tmp_path, monkeypatch):
    monkeypatch.setattr(conversions, "_rescaled_weights", lambda model: ())
    status, printed, _ = run_command(save_folder(tiny_model("rwkv"), tmp_path / "dense"), tmp_path / "packed")
    assert status == 1 and "does not compute what the pruned model did" in printed
    assert [path.name for path in (tmp_path / "packed").iterdir()] == ["unfinished-pruning"]
