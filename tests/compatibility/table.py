"""Write the docs' compatibility table from the rows here: `python -m tests.compatibility.table`."""

import importlib
import re
from pathlib import Path

from .row import Row

PAGE = Path(__file__).parents[2] / "docs/reference/compatibility.md"
_BLOCK = re.compile(r"(?<=<!-- rows of tests.compatibility -->\n).*?(?=<!-- end -->)", re.S)


def all_rows():
    """Return the `ROWS` of each `*_rows.py`, by library and with torch first."""
    names = sorted(path.stem for path in Path(__file__).parent.glob("*_rows.py"))
    rows = [row for name in names for row in importlib.import_module(f"tests.compatibility.{name}").ROWS]
    return sorted(rows, key=lambda row: (not row.library.startswith("torch"), row.library.lower()))


def _result(row: Row):
    verdict = f'{row.verdict.value}: "{row.way_out}"' if row.way_out else row.verdict.value
    return f"{verdict}. {row.note}" if row.note else verdict


def filled(page):
    """Return the page's text with the table made anew."""
    lines = [f"| {row.library} | {row.action} | {_result(row)} |" for row in all_rows()]
    table = "\n".join(["", "| Library | What is done | Result |", "|---|---|---|", *lines, "", ""])
    return _BLOCK.sub(lambda _: table, page)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
