"""Running a measurement on two ranks, and bringing back what each returns."""

import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

from tests.processes import run_over

_Result = TypeVar("_Result")


def on_two_ranks(
    measure: Callable[[int], _Result], transport: Literal["torch", "mpi"] = "torch"
) -> list[_Result]:
    """Call `measure(rank)` in two new processes, and return the results in the order of the ranks."""
    with tempfile.TemporaryDirectory() as folder:
        run_over(transport, _measure_into, measure, Path(folder), timeout=7200)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(2)]


def _measure_into(rank: int, measure: Callable[[int], object], folder: Path) -> None:
    (folder / str(rank)).write_bytes(pickle.dumps(measure(rank)))
