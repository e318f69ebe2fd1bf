"""Types for argparse that read numbers as people type them: 80GB, 7e9, 1,024, 90%.

`size` and `fraction` are such types, and `count` and `amount` return one.
"""

import re
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from fractions import Fraction

# A comma only separates thousands, so "0,9" and "1,5" are refused and not misread. The exponent has at most
# two digits, which keeps every number within a float's range.
_NUMBER_AND_UNIT = re.compile(
    r"""\+?(?P<number>
        ([1-9]\d{0,2}(,\d{3})+ | \d+(_\d+)* | (?=\.\d)) (\.\d*)? ([eE][+-]?0*\d{1,2})?
    ) \s* (?P<unit>\D*)""",
    re.VERBOSE,
)
_LONGEST = 100
_DECIMAL = {prefix: 1000**power for power, prefix in enumerate(["", *"kmgtp"])}
_BINARY = {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgtp", start=1)}

# The multiplier for each spelling of a unit. A spelling is looked up as it is typed, and then in lower case.
Units = Mapping[str, int | Fraction]


def _with_prefixes(prefixes: Units, *names: str) -> Units:
    return {prefix + name: multiplier for prefix, multiplier in prefixes.items() for name in names}


BYTES = _with_prefixes(_DECIMAL | _BINARY, "", "b", "bytes")
FLOPS = _with_prefixes(_DECIMAL, "", "flops", "flop/s")
# For a link, a capital B means bytes.
BITS_PER_SECOND: Units = {
    **_with_prefixes(_DECIMAL, "", "b", "bit", "bps", "b/s", "bit/s"),
    **{
        spelling + name: 8 * multiplier
        for prefix, multiplier in (_DECIMAL | _BINARY).items()
        for spelling in (prefix, prefix.capitalize())
        for name in ("B", "Bps", "B/s")
    },
}
SECONDS: Units = {
    "s": 1,
    "ms": Fraction(1, 10**3),
    **dict.fromkeys(["us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"], Fraction(1, 10**6)),
    "ns": Fraction(1, 10**9),
}
RATIO: Units = {"x": 1, "%": Fraction(1, 100)}


def _read(word: str, units: Units, default_unit: int | Fraction = 1) -> Fraction | None:
    """Return the word's exact value, or None if it is invalid. Without a unit, `default_unit` applies."""
    match = _NUMBER_AND_UNIT.fullmatch(word.strip()) if len(word) <= _LONGEST else None
    if match is None:
        return None
    unit = match["unit"]
    multiplier = units.get(unit, units.get(unit.lower())) if unit else default_unit
    return None if multiplier is None else Fraction(match["number"].replace(",", "")) * multiplier


def size(word: str) -> int:
    """Parse a number of bytes. 80GB and 80G are decimal, and 80GiB is binary."""
    value = _read(word, BYTES)
    if value is None or value < 1:
        raise ArgumentTypeError(f"must be a size, such as 80GB, 512MiB or 1e9 (bytes), not {word!r}")
    return round(value)


def count(most: int, *, k: int = 1000) -> Callable[[str], int]:
    """Return a parser for a whole number from 1 to `most`, such as 1,024, 4k, 7B or 7e9.

    Args:
        most: the largest number allowed.
        k: the multiplier of the suffix k. Pass 1024 where 4k usually means 4096, as for a context length.
    """
    units = {**_DECIMAL, **_BINARY, "k": k, "b": 10**9}

    def parse(word: str) -> int:
        value = _read(word, units)
        if value is None or value.denominator != 1 or not 1 <= value <= most:
            raise ArgumentTypeError(f"must be a whole number from 1 to {most:,}, not {word!r}")
        return int(value)

    return parse


def fraction(word: str) -> float:
    """Parse a fraction that is at least 0 and below 1, such as 0.9 or 90%."""
    value = _read(word, {"%": RATIO["%"]})
    if value is None or float(value) >= 1:
        raise ArgumentTypeError(f"must be at least 0 and below 1 (0.9 for 90%, or 90%), not {word!r}")
    return float(value)


def amount(units: Units, unit: str, *, plausible: tuple[float, float]) -> Callable[[str], float]:
    """Return a parser for a positive amount, which it converts to `unit`.

    Args:
        units: the units that may follow the number.
        unit: the unit of the result, and of a number that is typed without a unit.
        plausible: the expected range of a number without a unit. A number outside this range was probably
            meant in another unit, such as 80e9 for 80 GB. It is accepted, with a printed warning.
    """
    multiplier = units[unit.lower()]

    def parse(word: str) -> float:
        value = _read(word, units, default_unit=multiplier)
        if value is None or not 1e-12 < value / multiplier < 1e15:
            raise ArgumentTypeError(f"must be a positive number, in {unit} or with its unit, not {word!r}")
        has_no_unit = _read(word, units={}) is not None
        if has_no_unit and not plausible[0] <= value / multiplier <= plausible[1]:
            print(
                f"{word.strip()} has no unit, so it is read as {float(value / multiplier):,.12g} {unit}. "
                "Did you mean that? If not, write the unit after the number.",
                file=sys.stderr,
            )
        return float(value / multiplier)

    return parse
