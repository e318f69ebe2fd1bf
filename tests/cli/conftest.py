"""A tiny dense chat model's folder, and `sparsetensor prune` with small options."""

import pytest

from sparsetensor.cli import main


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    pytest.importorskip("transformers")
    from tests.cli.tiny_folders import save_folder, tiny_model

    model = tiny_model("llama", num_hidden_layers=3, tie_word_embeddings=True)
    folder = save_folder(model, tmp_path_factory.mktemp("dense"))
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": [2, 4]}')
    return folder


@pytest.fixture
def prune_arguments(source, tmp_path, monkeypatch):
    """Return the command's arguments, in a working directory that has `text.txt`."""
    from tests.cli.tiny_folders import TEXT

    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def arguments(*options, model=source, folder="packed"):
        small = ["--sparsity", "50%", "--rows", "4", "--context", "16", "--tune", "1", "--eval-rows", "2"]
        return ["prune", str(model), folder, *small, "--device", "cpu", *options]

    return arguments


@pytest.fixture
def prune(prune_arguments):
    return lambda *options, **places: main(prune_arguments(*options, **places))
