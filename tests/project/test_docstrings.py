"""Public docstrings describe every argument, and the examples in all docstrings run."""

import ast
import doctest
import inspect
import re

import pytest
import torch

import sparsetensor as st
from tests.processes import ROOT
from tests.project.released import names

PACKAGE = ROOT / "sparsetensor"


def described_arguments(docstring):
    """Return the names that open the entries of an `Args:` section, such as `seed:` or `end, every:`."""
    section = re.search(r"^Args:\n((?: .*\n|\n)+)", inspect.cleandoc(docstring) + "\n", re.MULTILINE)
    entries = re.findall(r"^    (\S[\w*, ]*):", section[1] if section else "", re.MULTILINE)
    return {name for entry in entries for name in re.findall(r"\w+", entry)}


def arguments_of(name, value):
    """Return the arguments that a user passes. A trainer, not its user, calls a callback's methods."""
    if name in names.NOT_CONSTRUCTED_BY_USERS or "Callback." in name or names.signature_of(value) is None:
        return set()
    return inspect.signature(value).parameters.keys() - {"self", "args", "kwargs"}


def test_only_the_entries_of_the_args_section_count():
    docstring = """Prune a model.

    Args:
        end, every: when the masks change. It goes on to a second line, with
            seed: in it.
        **options: the rest.

    Raises:
        ValueError: if it must.
    """
    assert described_arguments(docstring) == {"end", "every", "options"}


@pytest.mark.parametrize("module", [*names.MODULES, *names.TRAINER_MODULES])
def test_public_docstrings_describe_every_argument(module):
    faults = []
    for name, value in names.public_objects([module]).items():
        if not value.__doc__:
            faults.append(f"{name} has no docstring")
        elif missing := arguments_of(name, value) - described_arguments(value.__doc__):
            faults.append(f"{name} does not describe {', '.join(sorted(missing))}")
    assert not faults, "\n".join(faults)


def examples_in(path):
    """Yield a doctest for each docstring of a file that has examples. Each knows `torch`, `nn` and `st`."""
    for node in ast.walk(ast.parse(path.read_text())):
        can_have_docstring = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if can_have_docstring and ">>>" in (docstring := ast.get_docstring(node) or ""):
            given, name = {"torch": torch, "nn": torch.nn, "st": st}, getattr(node, "name", path.stem)
            yield doctest.DocTestParser().get_doctest(
                docstring, given, name, str(path), node.body[0].lineno - 1
            )


def files_with_examples():
    for path in sorted(PACKAGE.rglob("*.py")):
        if ">>>" in path.read_text():
            yield pytest.param(path, id=str(path.relative_to(PACKAGE)))


@pytest.mark.parametrize("path", list(files_with_examples()))
def test_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    for example in examples_in(path):
        torch.manual_seed(0)
        runner.run(example, out=report.append)
    assert not runner.failures, "".join(report)


@pytest.mark.parametrize("name", ["sparsify", "densify", "summary", "save", "SparseTensor"])
def test_the_main_names_show_a_use(name):
    assert ">>>" in getattr(st, name).__doc__
