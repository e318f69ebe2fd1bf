"""The package as users get it: its import, its wheel and its demo."""

import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.planted_faults import FAULTS
from tests.processes import ROOT, TORCHRUN, run_python


def test_the_import_is_light_and_replaces_no_torch_function():
    source = """
        import sys, torch
        owners = [torch, torch.Tensor, torch.nn.Module, torch.nn.functional, torch.optim.Optimizer]
        before = [dict(vars(owner)) for owner in owners]
        import sparsetensor
        print([key for owner, old in zip(owners, before) for key in old if vars(owner)[key] is not old[key]])
        print(list({"triton", "numba", "mpi4py", "transformers", "safetensors"} & set(sys.modules)))
    """
    assert run_python(source).split() == ["[]", "[]"]


@pytest.mark.slow
def test_the_wheel_has_one_top_level_name_and_passes_its_own_check(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info")
    )
    # Builds an sdist, and the wheel from that.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    wheel = next(source.glob("dist/*.whl"))
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"sparsetensor"}
    assert {"sparsetensor/py.typed", "sparsetensor/triton_kernels/scatter.py"} <= set(names)

    install = ["pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", site, wheel]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    lend_compiled_kernels(site)
    # Without a GPU the check takes Numba's kernels, so the packaged Triton kernels get a run of their own.
    for_triton = [["--backend", "triton", "--only", "gather"]] if importlib.util.find_spec("triton") else []
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONVERBOSE": "1"}
    for options in [[], *for_triton]:
        command = [site / "bin/sparsetensor", "check", *options]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and done.stdout.endswith("Passed.\n"), done.stdout + done.stderr[-2000:]
        assert f"{site}/sparsetensor/selfcheck" in done.stderr and f"{ROOT}/sparsetensor/" not in done.stderr
        assert options or "numba" in done.stdout
        assert options or (done.stdout.count(" ms: ") == 3 and "training" in done.stdout), done.stdout


def lend_compiled_kernels(site):
    """Spare an installed copy a minute of compiling. Older Numbas compare the sources' times."""
    ours, theirs = (root / "sparsetensor/backends/cpu" for root in (ROOT, site))
    (theirs / "__pycache__").mkdir()
    for cached in ours.glob("__pycache__/*.nb[ic]"):
        shutil.copy(cached, theirs / "__pycache__")
    for module in theirs.glob("*.py"):
        shutil.copystat(ours / module.name, module)


@pytest.mark.slow
def test_the_example_runs_on_a_users_file(tmp_path):
    text = tmp_path / "my notes.txt"
    text.write_text("Größe ist nicht alles. " * 200, encoding="utf-8")
    command = [*TORCHRUN, ROOT / "examples" / "train_gpt.py"]
    done = subprocess.run(
        [*command, "--text", text, "--steps", "60"], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    loss, state, sent, _ = (
        [float(cell) for cell in line.split()[-3:]] for line in done.stdout.splitlines()[-4:]
    )
    assert max(loss[:2]) < 4  # Chance is 5.5.
    assert state[2] <= 0.25 and sent[2] <= 0.25


def test_every_planted_fault_still_applies():
    assert not [
        (path, text) for path, text, *_ in FAULTS if text not in (ROOT / "sparsetensor" / path).read_text()
    ]
