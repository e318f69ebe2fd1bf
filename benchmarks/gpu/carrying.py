"""Carrying results home from a machine that has the source but no clone.

A run cannot name its commit there, so each section also has `source`, a digest of the code. Recording
compares it with a clean clone's, and then names that clone's commit.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from .. import environment, results
from ..results import Results
from ..run import record, why_not_record

_FOLDERS = ("sparsetensor", "triton_kernels", "benchmarks", "examples", "tests")


def source_digest(root: Path) -> str:
    """Hash the code that can change a result."""
    digest = hashlib.sha256()
    for path in sorted({path.resolve() for folder in _FOLDERS for path in (root / folder).rglob("*.py")}):
        digest.update(f"{path.relative_to(root.resolve()).as_posix()}\0{path.read_text('utf-8')}\0".encode())
    return digest.hexdigest()[:16]


def why_not_a_gpus(carried: Results) -> str | None:
    """Return why these results must not stand in a GPU's file, if they must not."""
    commands = (section["command"] for section in carried["sections"].values())
    if carried["hardware"]["gpu"] in ("none", None) or any("--rehearse" in command for command in commands):
        return "a rehearsal on a CPU is no result of a GPU"
    return None


def record_files(machine: str, paths: Sequence[Path], root: Path) -> list[str]:
    """Merge runs into a machine's file and the manual. Return the sections that measured other code.

    Those are left out. Of two sections with one name, the later file's stays.

    Raises:
        ValueError: if the file would be untrue, or there is nothing to record. Then nothing has changed.
    """
    runs, commit, source = (
        [results.read(path) for path in paths],
        environment.clean_commit(root),
        source_digest(root),
    )
    hardware = runs[0]["hardware"]
    for path, carried in zip(paths, runs):
        if reason := why_not_a_gpus(carried) or why_not_record(machine, carried["hardware"], commit, root):
            raise ValueError(f"cannot record {path}: {reason}")
        if carried["hardware"] != hardware:
            raise ValueError(f"cannot record {path}: it is from another kind of machine than {paths[0]}")
    sections, stale = {}, []
    for carried in runs:
        for name, section in carried["sections"].items():
            if section.pop("source", None) == source:
                sections[name] = section | {"commit": commit}
            else:
                stale.append(name)
    if not sections:
        raise ValueError(
            "cannot record: the code here is not what was measured, so check out the commit that was"
        )
    record(machine, hardware, sections, root)
    return [name for name in stale if name not in sections]
