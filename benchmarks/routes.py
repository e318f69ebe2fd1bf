"""Where the sparse route stops paying: the measurements behind the rule in `backends/cpu/costs.py`."""

from collections.abc import Iterator

import torch

from sparsetensor.backends import Matrix, cpu
from sparsetensor.backends.interface import ProductKind

from .layers import ROUTES, dense_and_packed, forward_and_backward
from .table import Table
from .timing import compare

DENSITIES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7)
# Inputs, outputs, tokens and dtype.
CASES = [
    (768, 3072, 512, torch.float32),
    (768, 3072, 4, torch.float32),
    (128, 128, 512, torch.float32),
    (2048, 16, 512, torch.float32),
    (768, 3072, 512, torch.bfloat16),
]


def _row(inputs: int, outputs: int, tokens: int, dtype: torch.dtype) -> dict[str, object]:
    row: dict[str, object] = {"layer": f"{inputs} to {outputs}, {tokens} tokens, {str(dtype)[6:]}"}
    for density in DENSITIES:
        dense, packed = dense_and_packed(inputs, outputs, 1 - density, dtype)
        peers = {route: forward_and_backward(packed, dense, tokens, route) for route in ROUTES}
        timings = compare(peers, rounds=5, turn=0.01)
        storage = packed.weight._packed
        chosen = cpu.sparse_pays(
            Matrix(storage.pattern, storage.values, 0, outputs, inputs), dtype, tokens, ProductKind.GENERAL
        )
        gain = f"{timings['dense'].over(timings['sparse']):.2f}"
        row[f"{density:.0%} kept"] = f"**{gain}**" if chosen else gain
    return row


def run() -> Iterator[Table]:
    if "sparse" in ROUTES:
        yield Table(
            "Speed-up of the sparse route over the dense route; bold where chosen", [_row(*c) for c in CASES]
        )
