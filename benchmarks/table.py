"""A benchmark's result, as Markdown and as JSON."""

from dataclasses import dataclass, field
from typing import Any

from .timing import Timing


@dataclass
class Table:
    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        cells = [[_text(row.get(column, "")) for column in columns] for row in self.rows]
        lines = [columns, ["---"] * len(columns), *cells]
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def json(self) -> dict[str, Any]:
        rows = [{k: _plain(v) for k, v in row.items()} for row in self.rows]
        return {"title": self.title, "rows": rows}


def _text(value: Any) -> str:
    if isinstance(value, Timing):
        return f"{_text(value.median * 1e3)} ms ±{value.spread / 2:.0%}"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
    return str(value)


def _plain(value: Any) -> Any:
    if isinstance(value, Timing):
        return {"median": value.median, "spread": value.spread, "samples": value.samples}
    return value
