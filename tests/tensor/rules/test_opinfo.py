"""A few of PyTorch's samples for every operator. `make check NAME=opinfo` runs them all."""

import re
import subprocess
import sys

import pytest

from tests.processes import ROOT


@pytest.mark.parametrize("part", [0, 1])
def test_no_wrong_answer_and_few_refusals(part):
    command = [sys.executable, "-m", "tests.opinfo", "--samples", "2", "--part", str(part), "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) operators", done.stdout)[1]) > 300
    listed = (ROOT / "docs/reference/compatibility.md").read_text()
    assert all(f"`{name}" in listed for name in re.findall(r"refused: (\S+),", done.stdout))
