"""Checks of the kinds of argument that several parts of the library take."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any


def check_fraction(value: Any, name: str = "sparsity") -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a fraction from 0 to 1 (0.9 for 90%), not {value!r}")


def check_count(value: Any, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_choice(value: Any, name: str, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
