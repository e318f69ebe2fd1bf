"""A table of results, its stored form, and its Markdown.

A cell is stored as a string, a number, or one of two objects:

- `{"median": 0.551, "spread": 0.04, "samples": [...]}` is a `Timing`, in seconds. Only the median is needed.
- `{"template": "{:.2f}x", "values": [1.9]}` is a `Formatted`.
"""

import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NotRequired, TypedDict

from .timing import Timing


class Formatted(NamedTuple):
    """Numbers, and the `str.format` template that prints them. A bare `{}` gives a float three digits."""

    template: str
    values: Sequence[float]


def formatted(template: str, *values: float) -> Formatted:
    """Return a cell that prints the values through the template."""
    return Formatted(template, values)


def ratio(value: float) -> Formatted:
    """Return a cell that prints a speed-up or another ratio with two decimals."""
    return formatted("{:.2f}", value)


class StoredTiming(TypedDict):
    """A `Timing` in a results file."""

    median: float
    spread: NotRequired[float]
    samples: NotRequired[list[float]]


class StoredFormatted(TypedDict):
    """A `Formatted` in a results file."""

    template: str
    values: list[float]


Cell = str | float | Timing | Formatted
StoredCell = str | float | StoredTiming | StoredFormatted
# The cells by their columns' headings. The first cell names the row.
Row = dict[str, Cell]
StoredRow = dict[str, StoredCell]


class StoredTable(TypedDict):
    """A `Table` in a results file, which holds it under its name."""

    title: str
    rows: list[StoredRow]


@dataclass
class Table:
    """Rows as the manual prints them. A page asks for them by their section's name and by `name`."""

    name: str
    title: str
    rows: list[Row] = field(default_factory=list)

    def stored(self) -> StoredTable:
        """Return the table as JSON can hold it."""
        rows = [{column: _stored(cell) for column, cell in row.items()} for row in self.rows]
        return {"title": self.title, "rows": rows}


def _stored(cell: Cell) -> StoredCell:
    if isinstance(cell, Timing):
        return {"median": cell.median, "spread": cell.spread, "samples": cell.samples}
    if isinstance(cell, Formatted):
        return {"template": cell.template, "values": list(cell.values)}
    return cell


class _ThreeDigits(string.Formatter):
    """`str.format`, except that a float without a format gets at least three significant digits."""

    def format_field(self, value: object, format_spec: str) -> str:
        if isinstance(value, float) and not format_spec:
            format_spec = ",.0f" if abs(value) >= 99.95 else "#.3g"
        return format(value, format_spec)


_format = _ThreeDigits().format


def text(cell: StoredCell) -> str:
    """Return a cell as it is printed. A time is its median, ± half its interquartile range."""
    if not isinstance(cell, dict):
        return _format("{}", cell)
    if "template" in cell:
        return _format(cell["template"], *cell["values"])
    spread = f" ±{cell['spread'] / 2:.0%}" if "spread" in cell else ""
    return _format("{} ms", cell["median"] * 1e3) + spread


def markdown(rows: Sequence[StoredRow]) -> str:
    """Return the rows as a Markdown table, with the columns in the order of the fullest row."""
    columns = list(dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row))
    cells = [[text(row.get(column, "")) for column in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in [columns, ["---"] * len(columns), *cells])
