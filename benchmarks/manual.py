"""Write the recorded results into the README and the docs.

A page holds blocks, each from a line `<!-- generated: WHAT -->` to a line `<!-- end -->`. WHAT is one of:

    SECTION/TABLE             that table, from every machine that has it; a * in SECTION fits several
    SECTION/TABLE on MACHINE  that table, from one machine
    machines                  the list of machines
    headlines                 the README's figures
"""

import argparse
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from . import results
from .headlines import headlines
from .results import Results, Section
from .table import StoredRow, markdown

BLOCK = re.compile(
    r"^<!-- generated: (?P<what>[^\n]*) -->\n(?:(?!<!-- generated).)*?^<!-- end -->$", re.M | re.S
)
NOT_MEASURED = "No machine has recorded this table.\n"
_UNKNOWN = "not recorded"


def pages(root: Path) -> list[Path]:
    """Return the README, the detailed figures, and every page of the docs."""
    return [root / "README.md", root / "benchmarks/FIGURES.md", *sorted(root.glob("docs/**/*.md"))]


def regenerate(root: Path) -> list[Path]:
    """Rewrite the pages that differ from the recorded results, and return them."""
    machines, changed = results.recorded(root), []
    for page in pages(root):
        before = page.read_text(encoding="utf-8")
        if (after := filled(before, machines)) != before:
            page.write_text(after, encoding="utf-8")
            changed.append(page)
    return changed


def filled(page: str, machines: dict[str, Results]) -> str:
    """Return a page's text with each of its blocks made anew."""
    return BLOCK.sub(
        lambda block: (
            f"<!-- generated: {block['what']} -->\n\n{_block(block['what'], machines)}\n<!-- end -->"
        ),
        page,
    )


def _block(what: str, machines: dict[str, Results]) -> str:
    if what == "machines":
        return markdown([_machine_row(stem, machine) for stem, machine in machines.items()])
    if what == "headlines":
        return headlines(machines)
    path, _, stem = what.partition(" on ")
    section, _, table = path.partition("/")
    return _table(section, table, [machines[stem]] if stem else machines.values())


def _table(section_name: str, table: str, machines: Iterable[Results]) -> str:
    """Return one table with the rows of all these machines, and under it where each machine's came from."""
    sources = [
        (machine["name"], section)
        for machine in machines
        for name, section in machine["sections"].items()
        if fnmatchcase(name, section_name) and table in section["tables"]
    ]
    if not sources:
        return NOT_MEASURED
    rows: list[StoredRow] = []
    for name, section in sources:
        for index, row in enumerate(section["tables"][table]["rows"]):
            rows.append({"Machine": "" if index else name, **row} if len(sources) > 1 else row)
    origins = "<br>\n".join(f"{name}: {_origin(section)}" for name, section in sources)
    return f"{markdown(rows)}\n<sub>{origins}</sub>\n"


def _origin(section: Section) -> str:
    torch = section["versions"]["torch"] or f"version {_UNKNOWN}"
    return f"`{section['command']}`, torch {torch}, commit {section['commit'] or _UNKNOWN}."


def _machine_row(stem: str, machine: Results) -> StoredRow:
    hardware = machine["hardware"]
    gpu = None if hardware["gpu"] == "none" else hardware["gpu"]
    parts = hardware["cpu"] or f"name {_UNKNOWN}", hardware["generation"] or f"generation {_UNKNOWN}", gpu
    numba = {section["versions"].get("numba") or _UNKNOWN for section in machine["sections"].values()}
    return {
        "Machine": f"[{machine['name']}]({results.MACHINES.name}/{stem}.json)",
        "Processor": ", ".join(filter(None, parts)),
        "Cores": hardware["cores"] or _UNKNOWN,
        "torch's instructions": hardware["torch_capability"] or _UNKNOWN,
        "Vector path": hardware["vector_path"] or _UNKNOWN,
        "Numba": ", ".join(sorted(numba)),
    }


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m benchmarks.manual", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    ).parse_args()
    for page in regenerate(results.ROOT):
        print(f"Rewrote {page.relative_to(results.ROOT)}")


if __name__ == "__main__":
    main()
