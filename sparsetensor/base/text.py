"""Tables, sizes and users' names, as they are printed."""

from collections.abc import Sequence


def table(header: Sequence[str], body: Sequence[Sequence[str]], total: Sequence[str], left: int = 1) -> str:
    """The first `left` columns are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(header, *body, total)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "  ".join([*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])])
        for row in (header, rule, *body, rule, total)
    )


def size(nbytes: int) -> str:
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
