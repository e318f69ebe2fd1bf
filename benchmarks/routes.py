"""Where the sparse route stops paying: the measurements behind the rule in `backends/cpu/costs.py`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from sparsetensor.backends import Matrix, cpu
from sparsetensor.backends.interface import ProductKind
from sparsetensor.tensor import raw

from .layers import ROUTES, dense_and_packed, forward_and_backward
from .table import Row, Table, formatted
from .timing import compare

DENSITIES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.7)


class Layer(NamedTuple):
    """A linear layer, and the number of tokens that it is called with."""

    inputs: int
    outputs: int
    tokens: int
    dtype: torch.dtype = torch.float32


LAYERS = [
    Layer(inputs=768, outputs=3072, tokens=512),
    Layer(inputs=768, outputs=3072, tokens=4),
    Layer(inputs=128, outputs=128, tokens=512),
    Layer(inputs=2048, outputs=16, tokens=512),
    Layer(inputs=768, outputs=3072, tokens=512, dtype=torch.bfloat16),
]


def _row(layer: Layer) -> Row:
    inputs, outputs, tokens, dtype = layer
    suffix = "" if dtype is torch.float32 else f", {str(dtype).removeprefix('torch.')}"
    row: Row = {"Layer": f"{inputs} to {outputs}, {tokens} tokens{suffix}"}
    for density in DENSITIES:
        dense, packed = dense_and_packed(inputs, outputs, 1 - density, dtype)
        variants = {
            route: forward_and_backward(packed, dense, tokens=tokens, route=route) for route in ROUTES
        }
        timings = compare(variants, rounds=5, turn_seconds=0.01)
        weight = packed.weight
        matrix = Matrix(raw.pattern(weight), raw.values(weight), start=0, rows=outputs, columns=inputs)
        template = (
            "**{:.2f}**"
            if cpu.sparse_pays(matrix, dtype, tokens, ProductKind.GENERAL, transposed=False)
            else "{:.2f}"
        )
        row[f"{density:.0%} kept"] = formatted(template, timings["dense"].over(timings["sparse"]))
    return row


def measure() -> Iterator[Table]:
    if "sparse" in ROUTES:
        title = "Speed-up of the sparse route over the dense route; bold where chosen"
        yield Table("speed-ups", title, [_row(layer) for layer in LAYERS])
