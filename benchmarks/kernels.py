"""Scatter and gather of a mask in each encoding, against a memset and a copy of the dense buffer."""

import ctypes
from collections.abc import Iterator

import torch

from sparsetensor.backends import backend_for
from sparsetensor.tensor.pattern import Pattern

from .table import Table
from .timing import DEVICE, compare


def _row(rows: int, columns: int, sparsity: float) -> dict[str, object]:
    numel, kernels = rows * columns, backend_for(DEVICE)
    positions = Pattern.from_mask(torch.rand(numel, device=DEVICE) >= sparsity)
    values = torch.cat([torch.randn(positions.nnz), torch.zeros(1)]).to(DEVICE)
    source, out = torch.randn(numel, device=DEVICE), torch.empty(numel, device=DEVICE)
    gathered = torch.empty_like(values)
    peers = {
        "scatter": lambda: kernels.scatter(values, positions, out, 0),
        "gather": lambda: kernels.gather(source, positions, gathered),
        "memset": out.zero_ if out.is_cuda else lambda: ctypes.memset(out.data_ptr(), 0, out.nbytes),
        "zero_": out.zero_,
        "copy": lambda: out.copy_(source),
    }
    timings = compare(peers, rounds=21, turn=0.01)
    # Either kernel must touch the dense buffer, the values and the mask. A copy touches two buffers.
    share = (out.nbytes + values.nbytes + positions.code.nbytes) / (2 * out.nbytes)
    return {
        "shape": f"{rows} x {columns}",
        "sparsity": f"{sparsity:.0%}",
        **timings,
        "scatter / memset": timings["scatter"].over(timings["memset"]),
        "scatter / zero_": timings["scatter"].over(timings["zero_"]),
        "scatter, of copy bandwidth": f"{share * timings['copy'].over(timings['scatter']):.0%}",
        "gather, of copy bandwidth": f"{share * timings['copy'].over(timings['gather']):.0%}",
    }


def run() -> Iterator[Table]:
    shapes = [(1024, 1024), (3072, 768), (4096, 4096)] + [(16384, 16384)] * (DEVICE.type == "cuda")
    yield Table("Scatter and gather, fp32", [_row(*shape, s) for shape in shapes for s in (0.5, 0.9, 0.99)])
