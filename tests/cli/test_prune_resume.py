"""`sparsetensor prune` never loses its work."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from sparsetensor.cli import main
from sparsetensor.pruning.blockwise import walk
from tests.processes import run_python

pytest.importorskip("transformers")

from sparsetensor.cli import pruning_run
from sparsetensor.cli.destination import Destination
from tests.cli.tiny_folders import save_folder, tiny_model


def files_in(folder):
    return {path.name: path.is_dir() or path.read_bytes() for path in Path(folder).iterdir()}


class Tuning:
    """Counts the blocks that are tuned, and runs `action` before the one of the number `at`."""

    def __init__(self, monkeypatch):
        self.count, self.at, self.action, self._tune = 0, None, self._interrupt, walk.tune_block
        monkeypatch.setattr(walk, "tune_block", self)

    def __call__(self, *args):
        self.count += 1
        if self.count == self.at:
            self.action()
        self._tune(*args)

    def _interrupt(self):
        raise KeyboardInterrupt


@pytest.fixture
def tuning(monkeypatch):
    return Tuning(monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", ["--text", "text.txt", "--budget", "owl"]), ("mixtral", []), ("gemma4_text", [])],
)
def test_after_ctrl_c_it_goes_on_to_the_same_folder(prune, tuning, monkeypatch, capsys, kind, options):
    model = save_folder(tiny_model(kind), Path("dense"))
    assert prune(*options, model=model, folder="unbroken") == 0
    blocks, tuning.count, tuning.at = tuning.count, 0, tuning.count
    assert prune(*options, model=model) == 130 and "the same command continues" in capsys.readouterr().err
    assert list(files_in("packed")) == ["unfinished-pruning"]
    sampling = pruning_run.generate_calibration
    monkeypatch.setattr(
        pruning_run, "generate_calibration", lambda *a, progress=True: None if progress else sampling(*a)
    )
    assert prune(*options, model=model) == 0 and f"{blocks - 1} of" in capsys.readouterr().err
    assert tuning.count == blocks + 1 and files_in("packed") == files_in("unbroken")


def test_after_a_kill_it_goes_on_and_prunes_a_damaged_block_again(prune, prune_arguments, tuning):
    source = f"""
        import os, signal, subprocess, sys
        program = '''
        import os
        from sparsetensor.cli import main
        os.chdir({os.getcwd()!r})
        sync = os.fsync
        def dying(file):
            if len([name for name in os.listdir("packed/unfinished-pruning") if "block" in name]) == 3:
                os.kill(os.getpid(), {int(signal.SIGKILL)})
            sync(file)
        os.fsync = dying
        main({prune_arguments()!r})
        '''
        print(subprocess.run([sys.executable, "-c", program]).returncode)
    """
    assert int(run_python(source)) == -signal.SIGKILL
    block = Path("packed/unfinished-pruning/block-0.safetensors")
    block.write_bytes(block.read_bytes()[:-1] + b"?")
    assert prune() == 0 and tuning.count == 2
    assert prune(folder="unbroken") == 0 and files_in("packed") == files_in("unbroken")


def test_eval_says_that_an_interrupted_folder_is_unfinished(source, tmp_path, capsys):
    (tmp_path / "unfinished-pruning").mkdir()
    assert main(["eval", str(tmp_path), "--dense", str(source)]) == 1
    assert "repeat its command" in capsys.readouterr().err


def test_another_run_cannot_take_over_the_work(prune, source, tuning, capsys):
    tuning.at = 2
    assert prune() == 130
    before = files_in("packed/unfinished-pruning")
    other = shutil.copytree(source, Path("other"))
    tiny_model("llama", num_hidden_layers=3, initializer_range=0.1).save_pretrained(other)
    for options, model, message in [
        (["--sparsity", "0.7"], source, "--sparsity was 0.5"),
        (["--text", "text.txt"], source, "--text was not given"),
        ([], other, "the model's digest was"),
    ]:
        assert prune(*options, model=model) == 1 and message in capsys.readouterr().err
    assert files_in("packed/unfinished-pruning") == before
    Path("packed/unfinished-pruning/run.json").write_text('{"version": 2}')
    assert prune() == 1 and "upgrade sparsetensor" in capsys.readouterr().err


def test_a_run_that_finished_no_block_does_not_hold_up_another(prune, tuning):
    tuning.at = 1
    assert prune() == 130 and prune("--seed", "1") == 0
    assert prune("--seed", "1", folder="unbroken") == 0 and files_in("packed") == files_in("unbroken")


def test_the_destination_may_be_a_mount_and_may_gain_files(prune, tuning):
    Path("packed/lost+found").mkdir(parents=True)
    inode = Path("packed").stat().st_ino  # A mount point cannot be replaced by another folder.
    tuning.at, tuning.action = 2, lambda: Path("packed/log.txt").write_text("mine")
    assert prune() == 0 and Path("packed").stat().st_ino == inode
    assert files_in("packed").keys() >= {"lost+found", "log.txt", "config.json", "model.packed.safetensors"}


def test_a_finished_result_outlives_a_failure_to_move_it(prune, tuning, monkeypatch, capsys):
    assert prune(folder="unbroken") == 0
    tuning.at, tuning.action = 5, lambda: Path("packed/tokenizer.json").write_text("mine")
    assert prune() == 1 and "the model is finished in" in capsys.readouterr().err
    assert Path("packed/tokenizer.json").read_text() == "mine"
    Path("packed/tokenizer.json").unlink()
    rename, allowed = Path.rename, iter(range(2))

    def failing(path, target):
        if next(allowed, None) is None:
            raise OSError("the disk has gone")
        rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", failing)
        assert prune() == 1 and Destination(Path("packed")).has_result
    assert not Path("packed/config.json").exists()
    assert prune() == 0 and tuning.count == 6 and files_in("packed") == files_in("unbroken")
    assert prune() == 1 and files_in("packed") == files_in("unbroken")
