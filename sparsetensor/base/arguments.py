"""Checks of the kinds of argument that several parts of the library take."""

import math
from collections.abc import Sequence
from numbers import Integral, Real


def check_fraction(value: object, name: str = "sparsity") -> None:
    """Raise a ValueError that names the argument, unless its value is a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a fraction from 0 to 1 (0.9 for 90%), not {value!r}")


def check_count(value: object, name: str, least: int = 1) -> None:
    """Raise a ValueError that names the argument, unless its value is a whole number from `least` up."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        message = f"{name} must be a whole number of at least {least}, not {value!r}"
        if isinstance(value, float) and least <= value < math.inf:
            message += f". That is a float: write {round(value)}, or put round() around the expression"
        raise ValueError(message)


def check_choice(value: object, name: str, choices: Sequence[str]) -> None:
    """Raise a ValueError that names the argument and the choices, unless its value is one of them."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
