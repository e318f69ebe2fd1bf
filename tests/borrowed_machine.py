"""A pytest plugin for `make gpu`, which runs the suite on whatever packages a machine has.

A test or a file that fails for want of an optional package is reported as skipped, with the package's name.
"""

import importlib.util
import re

import pytest

from benchmarks.gpu.parts import OPTIONAL_PACKAGES

# What a failure says when the package is missing, in this process or in one that a test has started.
_SYMPTOMS = {
    name: rf"No module named '?{name}\b|import of {name} halted|needs {name}\b" for name in OPTIONAL_PACKAGES
}
_SYMPTOMS["numba"] += r"|No module named 'llvmlite|route\('sparse'\) needs"
_MISSING = {name: symptom for name, symptom in _SYMPTOMS.items() if not importlib.util.find_spec(name)}
_MISSING["MPI"] = r"No such file or directory: '[^']*mpiexec'|cannot load MPI library"
# These assert what Numba's kernels do on CPU tensors. Without it they would fail with no symptom.
_ONLY_WITH_NUMBA = {"test_product_plans.py", "test_experts.py", "test_footprint.py"}


def pytest_addoption(parser):
    parser.addoption("--one-test-a-folder", action="store_true", help="for a rehearsal")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "numba" in _MISSING and item.path.name in _ONLY_WITH_NUMBA:
            item.add_marker(pytest.mark.skip("numba is missing"))
    if config.getoption("one_test_a_folder"):
        items[:] = {item.path.parent: item for item in reversed(items)}.values()


def _excused(report, path):
    """Turn a failure into a skip if its error, and not the source that is shown beside it, has a symptom."""
    if report.failed:
        errors = "\n".join(line for line in report.longreprtext.splitlines() if line.startswith("E "))
        for name, symptom in _MISSING.items():
            if re.search(symptom, errors):
                report.outcome, report.longrepr = "skipped", (str(path), 0, f"Skipped: {name} is missing")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _excused((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _excused((yield), item.path)
