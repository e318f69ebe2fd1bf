"""`make gpu`, rehearsed on the CPU: its parts, their time limit, and how results reach the manual."""

import os
import re
import sys

import pytest
import torch

from benchmarks import manual, results
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import figures, parts
from benchmarks.gpu.parts import Ending
from benchmarks.results import ROOT
from tests.benchmarks.test_recording import clone, commit, git  # noqa: F401

ROW = {"product": {"title": "A title", "rows": [{"Sparsity": "the first"}]}}


def refusal(capsys, *arguments, root=ROOT):
    with pytest.raises(SystemExit) as ended:
        command.main([*map(str, arguments)], root)
    assert ended.value.code
    return capsys.readouterr().err


def test_without_a_gpu_it_says_so(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "There is no GPU here" in refusal(capsys, "--out", tmp_path)
    assert not list(tmp_path.iterdir())


def test_every_test_file_is_in_one_part_and_no_part_can_take_ten_minutes(capsys, tmp_path):
    listed = [ROOT / file for part in parts.PARTS for file in parts.files_of(part)]
    assert sorted(listed) == sorted(ROOT.glob("tests/**/test_*.py"))
    assert {part for part in parts.PARTS if not parts.files_of(part)} == {
        "check",
        "ranks",
        *figures.BENCHMARKS,
    }
    assert parts.MOST_SECONDS + 2 * parts.GRACE_SECONDS < 600
    assert "at most" in refusal(capsys, "--out", tmp_path, "--seconds", 600)


def test_a_part_that_will_not_stop_is_killed_and_keeps_its_output(monkeypatch):
    monkeypatch.setattr(parts, "GRACE_SECONDS", 0.2)
    stubborn = ["sh", "-c", "trap '' INT; echo $$; exec sleep 600"]
    ending, output = parts.run_limited(stubborn, dict(os.environ), seconds=1)
    assert ending is Ending.CUT
    with pytest.raises(ProcessLookupError):
        os.kill(int(output), 0)


@pytest.mark.slow
def test_a_cut_benchmark_and_a_failed_part_lose_nothing(monkeypatch, tmp_path):
    scripts = {
        "check": "print('FAILED: mark.'); sys.exit(1)",
        "targets": f"json.dump({ROW}, open(sys.argv[1], 'w')); time.sleep(600)",
        "routes": "pass",
        "libraries": "print('9 skipped in 0.72s'); sys.exit(5)",
    }

    def arguments(part, tables, rehearsal):
        return ["-S", "-c", f"import json, sys, time; {scripts[part]}", str(tables)]

    monkeypatch.setattr(parts, "_arguments", arguments)
    options = ["--rehearse", "--out", str(tmp_path), "--seconds", "2", "--only"]
    assert command.main([*options, "libraries", "routes", "targets", "check"]) == 1
    sections = results.read(tmp_path / "rehearsal.json")["sections"]
    rows = [section["tables"]["outcome"]["rows"][0] for section in sections.values()]
    assert [(row["Outcome"], row["Summary"]) for row in rows] == [
        (Ending.FAILED, "FAILED: mark."),
        (Ending.CUT, "1 rows"),
        (Ending.PASSED, ""),
        (Ending.SKIPPED, "9 skipped"),
    ]
    scripts["targets"] = "sys.exit(1)"
    assert command.main([*options, "targets"]) == 1
    later = results.read(tmp_path / "rehearsal.json")["sections"]
    assert (
        later["gpu.check"] == sections["gpu.check"]
        and later["gpu.targets"]["tables"]["product"] == ROW["product"]
    )
    assert (tmp_path / "rehearsal.log").read_text().count("== targets") == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the benchmarks have their full sizes")
def test_results_are_carried_home_and_fill_the_page_but_a_rehearsals_do_not(clone, monkeypatch, capsys):  # noqa: F811
    def run_here(arguments, environment, seconds):
        *_, benchmark, path = arguments
        figures.measure(benchmark, path)
        return Ending.PASSED, ""

    monkeypatch.setattr(parts, "run_limited", run_here)
    monkeypatch.setattr(figures, "TOKENS", (1, 4))
    out, hidden = clone.parent / "out", (clone / ".git").rename(clone.parent / "git")
    assert command.main(["--rehearse", "--out", str(out), "--only", "targets", "routes"], clone) == 0
    hidden.rename(clone / ".git")
    home = ["--out", out, "--record", "new"]
    assert "no result of a GPU" in refusal(capsys, *home, "--from", out / "rehearsal.json", root=clone)
    assert "no result of a GPU" in refusal(capsys, *home, "--rehearse", root=clone)

    # Only a forged file can show the rest without a GPU.
    forged = (out / "rehearsal.json").read_text("utf-8").replace('"gpu": "none"', '"gpu": "a stand-in"')
    (out / "gpu.json").write_text(forged, "utf-8")
    home += ["--from", out / "gpu.json"]
    assert "no result of a GPU" in refusal(capsys, *home, root=clone)
    (out / "gpu.json").write_text(forged.replace(" --rehearse", ""), "utf-8")
    (clone / "benchmarks/new.py").touch()
    assert "commit or stash" in refusal(capsys, *home, root=clone)
    commit(clone)
    assert "not what was measured" in refusal(capsys, *home, root=clone)
    assert not git(clone, "status", "--porcelain")
    (clone / "benchmarks/new.py").unlink()
    head = commit(clone)
    assert command.main([*map(str, home)], clone) == 0
    for section in results.recorded(clone)["new"]["sections"].values():
        assert section.keys() == results.Section.__required_keys__ and section["commit"] == head
    page = (clone / "benchmarks/FIGURES.md").read_text("utf-8")
    assert manual.NOT_MEASURED not in page and "| routes | passed |" in page
    assert set(re.findall(r"generated: gpu\.\w+/(\S+)", page)) == figures.TITLES.keys()
    assert all(f"| {wanted} |" in page for wanted in ("1.20", "1.70", "3.00", "80%", "at most 1.05"))


def test_only_a_missing_package_excuses_a_failure(tmp_path):
    (tmp_path / "test_file.py").write_text("import hypothesis\n")
    (tmp_path / "test_calls.py").write_text("def test_a(): import timm\ndef test_b(): import a_typo\n")
    script = "import sys, pytest; sys.modules.update(hypothesis=None, timm=None); sys.exit(pytest.main())"
    options = ["-qrs", "-p", "tests.borrowed_machine", "-c", os.devnull, "--rootdir", tmp_path, tmp_path]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ending, output = parts.run_limited([sys.executable, "-c", script, *map(str, options)], variables, 600)
    assert ending is Ending.FAILED and "1 failed, 2 skipped" in output, output
    assert "hypothesis is missing" in output and "timm is missing" in output


def test_without_pytest_a_part_of_tests_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytest", None)
    outcome = parts.run("kernels", seconds=1, rehearsal=True)
    assert outcome.ending is Ending.FAILED and "pip install pytest" in outcome.summary
