"""The `sparsetensor` command."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.nn.utils import prune

import sparsetensor as st
from sparsetensor.cli import main
from sparsetensor.selfcheck.target import installed_version
from tests import architectures
from tests.processes import ROOT, run_python
from tests.reference import assert_equal, assert_same_state, twins


def build():
    return architectures.build("tied", width=20, dtype=torch.float32, device="cpu")[0]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(arguments) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def save_with_prune(model, reference, path):
    dense = build()
    dense.load_state_dict({k: v + (v == 0) for k, v in reference.model.state_dict().items()})
    for module, packed in ((dense.head, model.head), (dense.mix, model.mix)):
        prune.custom_from_mask(module, "weight", packed.weight.mask())
    torch.save(dense.state_dict(), path)


SOURCES = {
    "dense.safetensors": lambda model, reference, path: safetensors.torch.save_model(reference.model, path),
    "dense.PT": lambda model, reference, path: torch.save(reference.model.state_dict(), path),
    "packed.ckpt": lambda model, reference, path: torch.save(
        {"epoch": 1, "state_dict": model.state_dict()}, path
    ),
    "saved.pt": lambda model, reference, path: st.save(model, path),
    "packed.safetensors": lambda model, reference, path: st.save(model, path),
    "prune.pth": save_with_prune,
}


@pytest.mark.parametrize("source", SOURCES)
def test_pack_and_unpack(source, run):
    model, reference = twins(build())
    SOURCES[source](model, reference, source)
    assert "wrote out.safetensors" in run("pack", source, "out.safetensors")
    assert_same_state(st.load(build(), "out.safetensors"), model)
    assert run("inspect", source) == run("inspect", "out.safetensors")
    run("unpack", "out.safetensors", "back.safetensors")
    safetensors.torch.load_model(dense := build(), "back.safetensors", strict=source == "dense.safetensors")
    assert_same_state(dense, reference.model)


def test_inspect_shows_density_bytes_and_ties_as_text(run):
    weight = torch.arange(1000.0).view(10, 100) * (torch.arange(100) >= 90)
    torch.save({"h.10": torch.zeros(5), "h.2": weight, "a\x1b[2J": weight}, "model.pt")
    lines = [line.split() for line in run("inspect", "model.pt").splitlines()]
    assert lines[2] == ["h.2", "10", "x", "100", "100", "10.0%", "525", "B", "4.0", "kB"]
    assert lines[3] == ["h.10", "5", "5", "100.0%", "20", "B", "20", "B"]
    assert lines[-1] == [r"'a\x1b[2J'", "is", "tied", "to", "h.2"]


def test_nothing_is_overwritten_or_half_written(run):
    model, reference = twins(build())
    safetensors.torch.save_model(reference.model, "model.safetensors")
    (unpruned := build()).register_buffer("causal", torch.ones(4, 4).tril())
    safetensors.torch.save_model(unpruned, "unpruned.safetensors")
    Path("cut.safetensors").write_bytes((original := Path("model.safetensors").read_bytes())[:-1])
    torch.save({"epoch": 1}, "other.pt")
    for arguments, message in [
        (("model.safetensors", "model.safetensors"), "pass --force"),
        (("model.safetensors", "out.pt"), "must end in .safetensors"),
        (("model.safetensors", "absent/out.safetensors"), "folder does not exist"),
        (("absent.pt", "out.safetensors"), "no such file"),
        (("unpruned.safetensors", "out.safetensors"), "nothing to pack"),
        (("cut.safetensors", "model.safetensors", "--force"), "cut short"),
        (("other.pt", "out.safetensors"), "not a state dict"),
        ((".", "."), "not an empty folder"),
    ]:
        assert message in run("pack", *arguments, status=1)
    assert len(list(Path().iterdir())) == 4 and Path("model.safetensors").read_bytes() == original
    run("pack", "model.safetensors", "model.safetensors", "--force")
    assert_same_state(st.load(build(), "model.safetensors"), model)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {"w": "../model.safetensors"}}, "outside its folder"),
        ([], "not an index"),
        (None, "none of"),
    ],
)
def test_a_folder_with_a_bad_index(index, message, run):
    if index is not None:
        Path("model.safetensors.index.json").write_text(json.dumps(index))
    assert message in run("inspect", ".", status=1)


@pytest.mark.skipif(not installed_version("sparsetensor"), reason="the package runs from its source tree")
def test_the_installed_command(tmp_path):
    st.save(twins(build())[0], tmp_path / "model.safetensors")
    command = [Path(sys.executable).with_name("sparsetensor"), "inspect", tmp_path / "model.safetensors"]
    assert "head.weight is tied to embed.weight" in subprocess.check_output(command, text=True)


@pytest.mark.skipif(not installed_version("sparsetensor"), reason="every other test runs so")
def test_the_command_in_a_checkout_that_is_not_installed(tmp_path):
    """The interpreter sees links to all installed packages but this one, and a checkout without metadata."""
    packages, checkout = tmp_path / "packages", tmp_path / "checkout"
    packages.mkdir()
    checkout.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "sparsetensor" not in path.name:
            (packages / path.name).symlink_to(path)
    (checkout / "sparsetensor").symlink_to(ROOT / "sparsetensor")
    command = [sys.executable, "-S", "-m", "sparsetensor", "--version"]
    environment = {**os.environ, "PYTHONPATH": str(packages)}
    printed = subprocess.check_output(command, cwd=checkout, env=environment, text=True)
    assert printed == "sparsetensor from a source tree\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_one_tensor_is_in_memory_at_a_time(tmp_path):
    weight = torch.randn(1000, 1000) * (torch.rand(1000, 1000) < 0.5)
    safetensors.torch.save_file({f"w{i}": weight.clone() for i in range(60)}, tmp_path / "large.safetensors")
    safetensors.torch.save_file({"w": weight}, tmp_path / "small.safetensors")
    source = f"""
        import os
        from sparsetensor.cli import main
        os.chdir({str(tmp_path)!r})
        for name in ("small", "large"):
            main(["pack", f"{{name}}.safetensors", "packed.safetensors", "--force"])
            main(["unpack", "packed.safetensors", "dense.safetensors", "--force"])
            print(next(line for line in open("/proc/self/status") if "VmHWM" in line))
    """
    small, large = (int(line.split()[1]) for line in run_python(source).splitlines() if "VmHWM" in line)
    assert (large - small) * 1024 < 15 * weight.nbytes
    assert_equal(safetensors.torch.load_file(tmp_path / "dense.safetensors")["w59"], weight)
