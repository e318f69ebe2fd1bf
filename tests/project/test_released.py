"""The promises of each release: its public names stay, and what it stored loads and works.

Each release wrote its own fixtures, by running `tests/project/released`.
"""

import hashlib
import json

import pytest
import torch

from tests.processes import ROOT
from tests.project.released import names, pickles

FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = [FIXTURES / "a1a6493", FIXTURES / "c51051e"]
PICKLES = [path for folder in RELEASES for path in sorted(folder.glob("*.pt")) if path.stem in pickles.CASES]

# CHANGELOG.md has the upgrade step for each.
CHANGED_DEFAULTS = {"sparsetensor.pruning:Gradual": ["every=100 is now every=None"]}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def api(release):
    return json.loads((release / "names.json").read_text())


def test_every_public_name_keeps_its_signature(api):
    broken = {}
    for name, signature in api["signatures"].items():
        value = names.look_up(name)
        if signature is None:
            assert isinstance(value, type) or not callable(value), f"{name} has become a function"
        elif changes := names.breaking_changes(signature, names.signature_of(value)):
            broken[name] = changes
    assert broken == {
        name: changes for name, changes in CHANGED_DEFAULTS.items() if name in api["signatures"]
    }


def test_every_exported_name_is_still_exported(api):
    for name in api["signatures"]:
        module, attribute = name.split(":")
        if module in names.MODULES and "." not in attribute:
            assert attribute in names.look_up(f"{module}:__all__"), name


def test_results_and_objects_keep_their_fields(api):
    instances = names.instances()
    for label, fields in api["fields"].items():
        assert not [field for field in fields if not hasattr(instances[label], field)], label


def test_the_command_keeps_its_subcommands_and_flags(release):
    current = names.describe_command()
    for subcommand, arguments in json.loads((release / "command.json").read_text()).items():
        for name, old in arguments.items():
            new = current[subcommand][name]
            choices, allowed = old.pop("choices"), new.pop("choices")
            assert set(choices) <= set(allowed or choices), (subcommand, name)
            assert new["takes_value"] == old["takes_value"] and new["required"] <= old["required"], name
            assert old["default"] in (None, new["default"]), (subcommand, name)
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
        atol = 1e-6 if getattr(expected, "dtype", None) == torch.float32 else 1e-10
        torch.testing.assert_close(actual, expected, rtol=0, atol=atol, msg=lambda text: f"{where}: {text}")
    else:
        assert actual == expected, where


def progress_in(state):
    """Return the part of a pruner's or a callback's state that the releases stored too."""
    state = state.get("pruner", state)
    return {key: state[key] for key in ("steps", "distances", "history") if key in state}


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "error::sparsetensor.SparsityWarning")
@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_pickle_loads_and_goes_on_as_it_did(path):
    outcome = pickles.CASES[path.stem].use(torch.load(path, weights_only=False))
    expected = torch.load(path.with_suffix(".expected.pt"))
    if path.stem.startswith(("gradual", "rigl", "early_bird", "lightning")) and "state" in expected:
        # These formats have a newer version, so the release's own state is loaded, and compared in today's.
        *_, owner = torch.load(path, weights_only=False)
        owner.load_state_dict(expected["state"])
        expected["state"], outcome["state"] = map(progress_in, (owner.state_dict(), outcome["state"]))
    assert_same(outcome, expected, path.stem)


def test_no_fixture_has_been_written_again():
    """If this fails, restore the file: only its release could write it. A new format gets a new file."""
    lines = (FIXTURES / "SHA256SUMS").read_text().splitlines()
    digests = {FIXTURES / name: digest for digest, name in map(str.split, lines)}
    assert {path for folder in RELEASES for path in folder.iterdir()} <= digests.keys()
    for path, digest in digests.items():
        assert hashlib.sha256(path.read_bytes()).hexdigest() == digest, path.name
