"""Formatting of tables, byte counts and names for printing."""

from collections.abc import Sequence


def table(
    header: Sequence[str], body: Sequence[Sequence[str]], total: Sequence[str] = (), left: int = 1
) -> str:
    """Lay out rows between a header and any total. The first `left` columns align left, the rest right."""
    widths = [max(map(len, column)) for column in zip(header, *body, total or header)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "  ".join([*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])])
        for row in (header, rule, *body, *([rule, total] if total else []))
    )


def size(nbytes: int) -> str:
    """Format a number of bytes with a decimal unit, such as "2.4 kB"."""
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def some_names(names: Sequence[str], most: int = 5) -> str:
    """List names in quotes, for a message. Beyond the first `most`, only their number is given."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def printable(name: str) -> str:
    """Escape and quote a name that holds control characters, so that it cannot disturb a terminal."""
    return name if name.isprintable() else repr(name)
