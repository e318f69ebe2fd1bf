"""A fault in the source of each kernel, which `sparsetensor check` must notice.

`test_faults.py` plants Triton's. Numba's each cost a compilation, so `make faults` plants them, by running
this module in a copy of the repository. No fault reaches outside the check's buffers, even on a GPU.
"""

import contextlib
import io
import json
import sys
from typing import NamedTuple
from unittest import mock

import torch

from sparsetensor.cli import main
from sparsetensor.selfcheck import procedure
from sparsetensor.selfcheck.report import Fallback


class Fault(NamedTuple):
    """A change to a kernel's source, the row of the check that must fail, and a part of its variant."""

    path: str
    kernel: str
    text: str
    faulty: str
    row: str
    variant: str = ""


def _in(folder, *faults):
    return [Fault(f"{folder}/{file}.py", *rest) for file, *rest in faults]


TRITON_FAULTS = _in(
    "triton_kernels",
    ("bitmask", "_scatter_kernel", "(where >= 0) & (where < length)", "where < length", "scatter", "bitmask"),
    ("bitmask", "_scatter_kernel", "if HAS_BACKGROUND else 0", "if HAS_BACKGROUND else 1", "expand"),
    ("bitmask", "_gather_kernel", "mask=block == 0", "mask=block < 0", "gather", "bitmask"),
    ("bitmask", "_gather_kernel", "mask=where < length)", "mask=where < length - 1, other=0)", "compress"),
    ("scatter", "_scatter_kernel", "while first < last:", "if first < last:", "scatter", "indices"),
    ("gather", "_gather_kernel", "mask=slots <= nnz", "mask=slots < nnz", "gather", "indices"),
    ("threshold_select", "_update_kernel", "finite, total, old)", "finite, total, 0)", "threshold_select"),
    ("threshold_select", "_select_kernel", "(slots < room)", "(slots <= room)", "threshold_select"),
    ("nonzeros", "_mark_kernel", "flags << bit", "flags << (7 - bit)", "mark"),
    ("nonzeros", "_count_kernel", "mask=places < nbytes, other=0", "mask=places < nbytes, other=1", "count"),
    (
        "products",
        "along_rows",
        "odd.to(tl.float32) * odd_x",
        "odd.to(tl.float32) * even_x",
        "product",
        "W.T, ragged, at 50%, 1 ",
    ),
    (
        "products",
        "along_rows",
        'input_precision="ieee")',
        'input_precision="ieee") * 1.0001',
        "product",
        "W.T, ragged, at 50%, 40 ",
    ),
    ("products", "across_rows", "odd_sums += odd", "odd_sums += even", "product", "W, ragged, at 50%, 1 "),
    (
        "products",
        "along_kept_values",
        "value_ptr + done + 1",
        "value_ptr + done",
        "product",
        "W.T, ragged, at 90%, 1 ",
    ),
    ("products", "add_parts", "(part < parts)", "(part < parts - 1)", "product", "W.T, ragged, at 50%, 40 "),
    (
        "index_bitmask",
        "mark_indices",
        "1 << (within & 31)",
        "1 << (within & 30)",
        "product",
        "W.T, ragged, at 99%, 4 ",
    ),
)
NUMBA_FAULTS = _in(
    "backends/cpu",
    ("scatter", "_scatter_kernel", "values[mask.nnz] if arguments.has_background else ", "", "scatter"),
    ("launch", "_run_parts", "range(begin, end)", "range(max(begin, 1), end)", "gather"),
    ("gather", "_gather_kernel", "values[mask.nnz] = 0", "pass", "gather"),
    ("threshold_select", "_threshold_select", ">= cutoff) << offset", ">= cutoff)", "threshold_select"),
    ("rows", "_copy_rows", "dense, value(0))", "dense, value(1))", "embedding"),
    (
        "line_starts",
        "_count_lines",
        "start + row * columns)",
        "start + row * columns - row % 2)",
        "embedding",
    ),
    (
        "few_token_kernels",
        "along_rows",
        "sums[member] + added",
        "sums[0] + added",
        "product",
        "W.T, ragged, at 50%, 4 ",
    ),
    (
        "few_token_kernels",
        "across_rows",
        "range(1, shape.panels)",
        "range(2, shape.panels)",
        "product",
        "W, ragged, at 50%, 1 ",
    ),
    (
        "tiles",
        "_tile",
        "as_picked(vector, tiles)",
        "as_picked(zero, tiles)",
        "gradients",
        "99%",
    ),
    ("tiled_kernels", "by_lists", "lists.sums[entry] = 0", "lists.sums[entry] = 1", "gradients", "99%"),
    (
        "tiled_kernels",
        "by_row_updates",
        "for entry in range(kept):",
        "for entry in range(1, kept):",
        "product",
        "W, ragged, at 99%, 4 ",
    ),
)


def check(*arguments, variant="", dtype=torch.float32):
    """Run the command on the cases of one dtype and variant, and return its exit status and its JSON.

    The fallback's own check, which takes a process, is left out.
    """
    cases = [
        case._replace(dtypes=[dtype])
        for case in procedure.own_cases()
        if variant in case.variant and dtype in case.dtypes
    ]
    with (
        mock.patch.object(procedure, "own_cases", lambda: cases),
        mock.patch.object(procedure, "check_fallback", lambda device: Fallback("torch", passed=False)),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        status = main(["check", "--json", *arguments])
    return status, json.loads(printed.getvalue())


def rows_with(status, report):
    return {one["name"] for rank in report["ranks"] for one in rank["results"] if one["status"] == status}


def is_noticed(fault, backend):
    """Return whether the check exits with 1, for a wrong number in the fault's row."""
    status, report = check("--backend", backend, "--only", fault.row, variant=fault.variant)
    return status == 1 and rows_with("wrong", report) == {fault.row}


if __name__ == "__main__":
    sys.exit(0 if is_noticed(NUMBA_FAULTS[int(sys.argv[1])], "cpu") else 1)
