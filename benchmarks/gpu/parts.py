"""The parts of `make gpu`, the most telling first, and running one within its time."""

import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from enum import StrEnum
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from ..results import ROOT
from ..table import StoredTable
from ..timing import usable_cores

# A part is interrupted after the first of these, and killed after the second more. With Python's own start,
# that is under ten minutes.
MOST_SECONDS, GRACE_SECONDS = 520, 20

PARTS = (
    "check",
    "kernels",
    "targets",
    "routes",
    "ranks",
    "training",
    "tensor",
    "distributed",
    "libraries",
    "rest",
)
# A test file belongs to the first part with a pattern that fits it. Those of "rest" barely use a GPU.
_TEST_FILES = [
    ("rest", ["backends/test_products.py", "backends/test_cpu_*", "backends/test_vector_*"]),
    ("rest", ["triton_kernels/test_compile.py"]),
    ("kernels", ["backends/*", "triton_kernels/*", "*/test_selection.py", "selfcheck/test_faults.py"]),
    ("training", ["model/*", "optim/*", "tensor/ops/*", "tensor/test_compile.py"]),
    ("tensor", ["tensor/*", "base/*", "checkpoint/*", "masks/*", "pruning/*"]),
    ("distributed", ["distributed/*", "pipeline/*", "selfcheck/*"]),
    ("libraries", ["integrations/*", "project/test_examples.py", "project/test_docs.py"]),
    ("rest", ["*"]),
]
_NO_PYTEST = "no test has run: pip install pytest, or '.[dev]' for all that the tests use"
# What is lost without each package.
OPTIONAL_PACKAGES = {
    "xdist": "tests run one at a time, so a part may be cut",
    "hypothesis": "the test files that have property tests are skipped",
    "numba": "the tests of the CPU's kernels are skipped",
    "mpi4py": "the tests over MPI are skipped",
    **dict.fromkeys(
        [
            "transformers",
            "accelerate",
            "peft",
            "lightning",
            "timm",
            "torchao",
            "matplotlib",
            "expecttest",
            "build",
        ],
        "the tests that use it are skipped",
    ),
}
# The line in which the check or pytest sums up its run.
_SUMMARY = re.compile(r"^(Passed\.|FAILED: .*|\d+ \w+.*(?= in \d+\.\d+s))", re.MULTILINE)


class Ending(StrEnum):
    """How a part ended."""

    PASSED = "passed"
    FAILED = "failed"
    CUT = "cut at its time limit"
    SKIPPED = "skipped"


class Outcome(NamedTuple):
    """What a part gave: its own summary, everything that it printed, and a benchmark's tables."""

    ending: Ending
    seconds: float
    summary: str
    output: str
    tables: dict[str, StoredTable]


def files_of(part: str) -> list[str]:
    """Return the test files of a part. Every file of the suite is in one."""
    files = sorted(path.relative_to(ROOT / "tests").as_posix() for path in ROOT.glob("tests/**/test_*.py"))
    return [
        f"tests/{file}"
        for file in files
        if part == next(name for name, globs in _TEST_FILES if any(fnmatch(file, glob) for glob in globs))
    ]


def _arguments(part: str, tables: Path, *, rehearsal: bool) -> list[str]:
    """Return the arguments of the Python that runs a part."""
    check = ["-m", "sparsetensor", "check", *([] if rehearsal else ["--backend", "triton"])]
    if part == "check":
        return check
    if part == "ranks":
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return [*torchrun, *loopback, *check, "--only", "hook", "channel"]
    if not (files := files_of(part)):
        return ["-m", f"{__package__}.figures", part, str(tables)]
    options = ["-q", "-rfEs", "--tb=short", "--continue-on-collection-errors", "-p", "tests.borrowed_machine"]
    if rehearsal:
        options.append("--one-test-a-folder")
    if (workers := min(8, usable_cores() // 2)) > 1 and importlib.util.find_spec("xdist"):
        options += ["-n", str(workers), "--dist", "worksteal"]
    return ["-m", "pytest", *options, *files]


def run_limited(command: list[str], environment: dict[str, str], seconds: float) -> tuple[Ending, str]:
    """Run a command in a process group of its own, and return how it ended and what it printed.

    When its time is up, or this process is interrupted, the group gets Ctrl-C, so that pytest still reports
    and torchrun ends its ranks. What is left after that is killed.
    """
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        job = subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **streams)
        try:
            ending = Ending.PASSED if job.wait(seconds) == 0 else Ending.FAILED
        except subprocess.TimeoutExpired:
            ending = Ending.CUT
        finally:
            for stop in (signal.SIGINT, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(job.pid, stop)
                    job.wait(GRACE_SECONDS)
        output.seek(0)
        return ending, output.read()


def run(part: str, seconds: float, *, rehearsal: bool) -> Outcome:
    """Run a part on the source tree, which need not be installed. A rehearsal sees no GPU."""
    if files_of(part) and not importlib.util.find_spec("pytest"):
        return Outcome(Ending.FAILED, seconds=0, summary=_NO_PYTEST, output="", tables={})
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment |= {"PYTHONUNBUFFERED": "1", "OMP_WAIT_POLICY": "PASSIVE"}
    if part == "ranks" and sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if rehearsal:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        path, started = Path(folder, "tables.json"), time.monotonic()
        command = [sys.executable, *_arguments(part, path, rehearsal=rehearsal)]
        ending, output = run_limited(command, environment, seconds)
        tables: dict[str, StoredTable] = json.loads(path.read_text()) if path.exists() else {}
    rows = sum(len(table["rows"]) for table in tables.values())
    summary = f"{rows} rows" if tables else ["", *_SUMMARY.findall(output)][-1]
    if ending is not Ending.CUT and re.fullmatch(r"\d+ skipped(, \d+ warnings?)?", summary):
        ending = Ending.SKIPPED  # pytest fails when it has skipped every file.
    return Outcome(ending, seconds=time.monotonic() - started, summary=summary, output=output, tables=tables)
