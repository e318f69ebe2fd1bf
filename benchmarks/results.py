"""The format of results: what every run writes, and what `benchmarks/machines/` holds for each machine.

A file describes one kind of machine, and holds sections. Sections are measured at different times, so each
names its own command, versions and commit. A fact that was not recorded is null. Where a section's timings
have no samples, its figures have only their printed digits, and its commit is the first that printed them.
"""

import json
import re
from pathlib import Path
from typing import TypedDict

from .table import StoredTable

FORMAT_VERSION = 1
ROOT = Path(__file__).parent.parent
# Relative to the repository's root.
MACHINES = Path("benchmarks", "machines")


class Hardware(TypedDict):
    """The facts that set one kind of machine apart from another."""

    cpu: str | None
    # The CPU's family and model numbers. A virtual machine's name for its CPU may not tell the generation.
    generation: str | None
    # The instructions that torch's kernels use, and those that ours use.
    torch_capability: str | None
    vector_path: str | None
    cores: int | None
    threads: int | None
    gpu: str | None


class Section(TypedDict):
    """The tables that one benchmark gave, by name, and what is needed to measure them again."""

    command: str
    commit: str | None
    versions: dict[str, str | None]
    tables: dict[str, StoredTable]


class Results(TypedDict):
    """A whole file. `name` is what the manual calls the machine."""

    version: int
    name: str
    hardware: Hardware
    sections: dict[str, Section]


def empty(name: str, hardware: Hardware) -> Results:
    """Return a machine's results before anything is measured."""
    return {"version": FORMAT_VERSION, "name": name, "hardware": hardware, "sections": {}}


def read(path: Path) -> Results:
    """Return a file's results. Raise `ValueError` if it has another version of the format."""
    results: Results = json.loads(path.read_text(encoding="utf-8"))
    if (version := results.get("version")) != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, and this code reads {FORMAT_VERSION}")
    return results


def write(path: Path, results: Results) -> None:
    """Write results with one row of a table on each line, so that a diff shows which rows changed."""
    indented = json.dumps(results, indent=1, ensure_ascii=False)
    # A row is an object that opens six levels deep.
    row = re.compile(r"(?<=^ {6})\{$.*?^ {6}\}", re.MULTILINE | re.DOTALL)
    compact = row.sub(lambda found: json.dumps(json.loads(found[0]), ensure_ascii=False), indented)
    path.write_text(compact + "\n", encoding="utf-8")


def recorded(root: Path) -> dict[str, Results]:
    """Return every machine's results by its file's stem, starting with the one that has most sections."""
    machines = {path.stem: read(path) for path in sorted((root / MACHINES).glob("*.json"))}
    return dict(sorted(machines.items(), key=lambda item: -len(item[1]["sections"])))
