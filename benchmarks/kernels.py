"""Scatter and gather of a mask in each encoding, against a memset and a copy of the dense buffer."""

import ctypes
from collections.abc import Iterator

import torch

from sparsetensor.backends import backend_for
from sparsetensor.tensor.pattern import Pattern

from .table import Row, Table, formatted, ratio
from .timing import DEVICE, compare


def _rows(rows: int, columns: int, sparsity: float) -> tuple[Row, Row]:
    """Time one shape at one sparsity. Return its row of the kernels' table, and of the baselines' table."""
    numel, kernels = rows * columns, backend_for(DEVICE)
    positions = Pattern.from_mask(torch.rand(numel, device=DEVICE) >= sparsity)
    values = torch.cat([torch.randn(positions.nnz), torch.zeros(1)]).to(DEVICE)
    source, out = torch.randn(numel, device=DEVICE), torch.empty(numel, device=DEVICE)
    gathered = torch.empty_like(values)
    variants = {
        "scatter": lambda: kernels.scatter(values, positions, out, 0),
        "gather": lambda: kernels.gather(source, positions, gathered),
        "memset": out.zero_ if out.is_cuda else lambda: ctypes.memset(out.data_ptr(), 0, out.nbytes),
        "zero_": out.zero_,
        "copy_": lambda: out.copy_(source),
    }
    timings = compare(variants, rounds=21, turn_seconds=0.01)
    scatter, gather, copy = timings["scatter"], timings["gather"], timings["copy_"]
    # Either kernel must touch the dense buffer, the values and the mask. A copy touches two buffers.
    share = (out.nbytes + values.nbytes + positions.code.nbytes) / (2 * out.nbytes)
    case: Row = {"Shape": f"{rows} x {columns}", "Sparsity": f"{sparsity:.0%}"}
    kernels_row = case | {
        "Scatter": scatter,
        "Over threaded `zero_`": ratio(scatter.over(timings["zero_"])),
        "Scatter, of copy bandwidth": formatted("{:.0%}", share * copy.over(scatter)),
        "Gather": gather,
        "Gather, of copy bandwidth": formatted("{:.0%}", share * copy.over(gather)),
    }
    baselines_row = case | {f"`{name}`": timings[name] for name in ("memset", "zero_", "copy_")}
    return kernels_row, baselines_row | {"Scatter over `memset`": ratio(scatter.over(timings["memset"]))}


def measure() -> Iterator[Table]:
    shapes = [(1024, 1024), (3072, 768), (4096, 4096)] + [(16384, 16384)] * (DEVICE.type == "cuda")
    kernels, baselines = zip(*(_rows(*shape, sparsity) for shape in shapes for sparsity in (0.5, 0.9, 0.99)))
    yield Table("kernels", "Scatter and gather, fp32", list(kernels))
    yield Table("baselines", "Filling and copying the dense buffer", list(baselines))
