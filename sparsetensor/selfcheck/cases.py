"""What a test case is, how it is run, and how it compares tensors."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple

import torch

from ..base import text
from .target import Target

# PRODUCT_DTYPES have product kernels on every device. DTYPES are all the dtypes that a parameter may have.
PRODUCT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DTYPES = (*PRODUCT_DTYPES, torch.float64)
# Cases call a kernel twice, on different tensors. The first call prepares and caches the launch, and the
# second takes the cached path.
CALLS = 2


class Case(NamedTuple):
    """One use of a kernel, to be tested in each of `dtypes`. `run` raises if any result is wrong."""

    name: str
    variant: str
    dtypes: Sequence[torch.dtype]
    run: Callable[[Target, torch.dtype], None]


class Status(StrEnum):
    """How a case ended."""

    OK = "ok"
    WRONG = "wrong"
    RAISED = "raised"
    SKIPPED = "skipped"


class Result(NamedTuple):
    """How a case ended in one dtype. Unless it is OK, `detail` says why."""

    name: str
    variant: str
    dtype: str
    status: Status
    detail: str

    @property
    def failed(self) -> bool:
        return self.status in (Status.WRONG, Status.RAISED)


class WrongNumber(Exception):
    """A result differs from the one that plain torch gives."""


class Skipped(Exception):
    """A case cannot run here."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(error: Exception) -> str:
    """Return an error's type and text on one line."""
    return text.printable(f"{type(error).__name__}: {' '.join(str(error).split())}"[:500])


def attempt(case: Case, target: Target, dtype: torch.dtype) -> Result:
    """Run a case with a fixed random seed. An exception is not raised, but recorded in the result."""
    status, detail = Status.OK, ""
    try:
        if dtype is torch.float64 and target.device.type == "mps":
            raise Skipped("this device has no float64")
        torch.default_generator.manual_seed(0)
        case.run(target, dtype)
    except Skipped as reason:
        status, detail = Status.SKIPPED, str(reason)
    except WrongNumber as error:
        status, detail = Status.WRONG, str(error)
    except Exception as error:
        status, detail = Status.RAISED, describe(error)
    return Result(case.name, case.variant, dtype_name(dtype), status, detail)


def expect(
    what: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: torch.Tensor | None = None
) -> None:
    """Raise `WrongNumber` unless `actual` equals `expected`, exactly or within each entry's tolerance.

    `expected` and `tolerance` are on the CPU. A NaN always counts as wrong.
    """
    actual = actual.detach().cpu()
    if actual.shape != expected.shape:
        raise WrongNumber(f"the shape of {what} is {tuple(actual.shape)}, not {tuple(expected.shape)}")
    right = actual == expected if tolerance is None else (actual.double() - expected).abs() <= tolerance
    if len(wrong := (~right).flatten().nonzero()):
        first = int(wrong[0])
        raise WrongNumber(
            f"{len(wrong):,} of {right.numel():,} entries of {what} are wrong. Entry {first:,} is "
            f"{actual.flatten()[first].item():.7g}, not {expected.flatten()[first].item():.7g}"
        )
