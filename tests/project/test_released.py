"""The promises of the release a1a6493: its public names stay, and what it stored loads and works.

That release wrote the fixtures, by running `tests/project/released`.
"""

import hashlib
import json

import pytest
import torch

from tests.processes import ROOT
from tests.project.released import names, pickles

FIXTURES = ROOT / "tests" / "fixtures"
RELEASE = FIXTURES / "a1a6493"
API = json.loads((RELEASE / "names.json").read_text())


@pytest.mark.parametrize("for_trainers", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_public_name_keeps_its_signature(for_trainers):
    broken = {}
    for name, signature in API["signatures"].items():
        if (name.split(":")[0] in names.TRAINER_MODULES) == for_trainers:
            value = names.look_up(name)
            if signature is None:
                assert isinstance(value, type) or not callable(value), f"{name} has become a function"
            elif changes := names.breaking_changes(signature, names.signature_of(value)):
                broken[name] = changes
    assert not broken


def test_every_exported_name_is_still_exported():
    for name in API["signatures"]:
        module, attribute = name.split(":")
        if module in names.MODULES and "." not in attribute:
            assert attribute in names.look_up(f"{module}:__all__"), name


def test_results_and_objects_keep_their_fields():
    instances = names.instances()
    for label, fields in API["fields"].items():
        assert not [field for field in fields if not hasattr(instances[label], field)], label


def test_the_command_keeps_its_subcommands_and_flags():
    current = names.describe_command()
    for subcommand, arguments in json.loads((RELEASE / "command.json").read_text()).items():
        for name, old in arguments.items():
            new = current[subcommand][name]
            choices, allowed = old.pop("choices"), new.pop("choices")
            assert set(choices) <= set(allowed or choices) and new == old, (subcommand, name)
        added = current[subcommand].keys() - arguments.keys()
        assert not [name for name in added if current[subcommand][name]["required"]], subcommand


@pytest.mark.parametrize(
    ("new", "changes"),
    [
        ("(a, b=1, c=2, *, e=4, d=3, **others)", []),
        ("(x, b=1, *, d=3, **options)", ["a is gone", "x is new and required"]),
        ("(a, c=2, b=1, *, d=3, **options)", ["b has moved"]),
        ("(a, *, b=1, d=3, **options)", ["b is now keyword-only"]),
        ("(a, b=True, *, d, **options)", ["b=1 is now b=True", "d=3 is now d"]),
        ("(a, b=1, *, d=3)", ["**options is gone"]),
    ],
)
def test_which_changes_of_a_signature_break_callers(new, changes):
    assert names.breaking_changes("(a, b=1, *, d=3, **options)", new) == changes


def assert_same(actual, expected, where):
    """Compare nested dicts and lists. Floats may differ by rounding, since CPUs add in different orders."""
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}, {key}")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10, msg=lambda text: f"{where}: {text}")
    else:
        assert actual == expected, where


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "error::sparsetensor.SparsityWarning")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if case.imports_trainer else [])
        for name, case in pickles.CASES.items()
    ],
)
def test_a_pickle_loads_and_goes_on_as_it_did(name):
    loaded = torch.load(RELEASE / f"{name}.pt", weights_only=False)
    assert_same(pickles.CASES[name].use(loaded), torch.load(RELEASE / f"{name}.expected.pt"), name)


def test_no_fixture_has_been_written_again():
    """If this fails, restore the file: only its release could write it. A new format gets a new file."""
    lines = (FIXTURES / "SHA256SUMS").read_text().splitlines()
    digests = {FIXTURES / name: digest for digest, name in map(str.split, lines)}
    assert set(RELEASE.iterdir()) <= digests.keys()
    for path, digest in digests.items():
        assert hashlib.sha256(path.read_bytes()).hexdigest() == digest, path.name
