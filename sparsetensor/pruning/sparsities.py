"""Parsing the `sparsity` argument, which is either a fraction or an "n:m" pattern."""

import re
from typing import NamedTuple

from ..base.arguments import check_fraction


class NOfM(NamedTuple):
    """Keep n of every m consecutive weights along a layer's inputs."""

    n: int
    m: int

    def __str__(self) -> str:
        return f"{self.n}:{self.m}"

    def check_fits(self, name: str, inputs: int) -> None:
        """Raise unless the named parameter's inputs fall into whole groups."""
        if inputs % self.m:
            raise ValueError(
                f"parameter {name!r} has {inputs} inputs, which is not a multiple of {self.m}: "
                "name it in exclude"
            )


def parse_sparsity(sparsity: float | str) -> float | NOfM:
    """Return a checked fraction, or the numbers of an "n:m"."""
    if not isinstance(sparsity, str):
        check_fraction(sparsity)
        return float(sparsity)
    numbers = re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", sparsity)
    if numbers is None or not 1 <= int(numbers[1]) <= int(numbers[2]):
        raise ValueError(
            'sparsity must be a fraction from 0 to 1 (0.9 for 90%), or "n:m", which keeps n of every m, as '
            f'"2:4" does; not {sparsity!r}'
        )
    return NOfM(int(numbers[1]), int(numbers[2]))
