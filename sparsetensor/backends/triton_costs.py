"""The cost model that chooses a fused Triton kernel and its tile shape, or else the dense route.

Costs are counted, never timed. They are per entry of the matrix, in bytes of memory traffic. Instruction
counts are per thread, in the code compiled for sm_90. `benchmarks/product_counts.py` counts the instructions,
and a test fails if they drift from the figures here. benchmarks/FIGURES.md explains the rule.
"""

import math
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import torch

from .interface import Matrix

# The instructions that a GPU is assumed to issue in the time that it moves one byte. An H100's peak rates
# give about 9. The figure here is lower because integer instructions issue at half the peak rate, and newer
# GPUs have more bandwidth per instruction.
INSTRUCTIONS_PER_BYTE = 2.5
# A product is split into parts along its input features until it has about this many warps, which hide the
# memory's latency.
_TARGET_WARPS = 2048
# A part covers at least this many tiles of input features, so that its partial sums add little to its cost.
_MIN_STEPS = 8


class Kernel(StrEnum):
    """The kernels of `triton_kernels/products.py`, by name."""

    ALONG_ROWS = "along_rows"
    ALONG_KEPT_VALUES = "along_kept_values"
    ACROSS_ROWS = "across_rows"


class Tiling(NamedTuple):
    """One way to run a product: a kernel, its tile shape, and its instructions per matrix entry."""

    kernel: Kernel
    tokens: int
    rows: int
    words: int
    warps: int
    instructions: float
    # The extra instructions per round of `along_kept_values`. A round handles one set bit of every word.
    instructions_per_round: float = 0

    @property
    def transposed(self) -> bool:
        return self.kernel is Kernel.ACROSS_ROWS


# The available tilings, keyed by the element size of the input in bytes.
TILINGS = {
    2: (
        Tiling(Kernel.ALONG_ROWS, tokens=1, rows=2, words=32, warps=1, instructions=9.1),
        Tiling(Kernel.ALONG_ROWS, tokens=16, rows=16, words=4, warps=1, instructions=8.9),
        Tiling(
            Kernel.ALONG_KEPT_VALUES,
            tokens=1,
            rows=2,
            words=32,
            warps=1,
            instructions=2.2,
            instructions_per_round=0.48,
        ),
        Tiling(Kernel.ACROSS_ROWS, tokens=1, rows=4, words=32, warps=4, instructions=9.2),
        Tiling(Kernel.ACROSS_ROWS, tokens=16, rows=16, words=16, warps=4, instructions=9.3),
    ),
    4: (
        Tiling(Kernel.ALONG_ROWS, tokens=1, rows=2, words=32, warps=1, instructions=7.4),
        Tiling(Kernel.ALONG_ROWS, tokens=16, rows=16, words=2, warps=1, instructions=27),
        Tiling(
            Kernel.ALONG_KEPT_VALUES,
            tokens=1,
            rows=2,
            words=32,
            warps=1,
            instructions=2.6,
            instructions_per_round=0.4,
        ),
        Tiling(Kernel.ACROSS_ROWS, tokens=1, rows=4, words=32, warps=4, instructions=7.9),
        Tiling(Kernel.ACROSS_ROWS, tokens=16, rows=16, words=8, warps=4, instructions=27),
    ),
}


@lru_cache
def tilings_on(device: torch.device, itemsize: int) -> tuple[Tiling, ...]:
    """Return the tilings that suit a device.

    Below sm_80 the 16-token tilings are left out, because they get no tensor cores and spill registers.
    """
    is_old = (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] < 8
    )
    return tuple(tiling for tiling in TILINGS[itemsize] if tiling.tokens == 1 or not is_old)


class FusedPlan(NamedTuple):
    """A tiling, its launch grid for one product, and the cost of that product per matrix entry."""

    tiling: Tiling
    programs: int
    parts: int
    part_length: int
    instructions: float
    bytes: float

    @property
    def cost(self) -> float:
        return max(self.bytes, self.instructions / INSTRUCTIONS_PER_BYTE)


def cheapest_plan(matrix: Matrix, dtype: torch.dtype, tokens: int, *, transposed: bool) -> FusedPlan:
    """Return the plan with the fewest instructions. Instructions, not bytes, limit these kernels."""
    tilings = tilings_on(matrix.values.device, dtype.itemsize)
    plans = [plan(tiling, matrix, tokens) for tiling in tilings if tiling.transposed == transposed]
    # A plan with several parts needs a second launch, so it must save 10% to be chosen.
    return min(plans, key=lambda plan: plan.instructions * (1 if plan.parts == 1 else 1.1))


def plan(tiling: Tiling, matrix: Matrix, tokens: int) -> FusedPlan:
    """Divide a product into tiles and count its work, including the padding to whole tiles."""
    down, across = math.ceil(matrix.rows / tiling.rows), math.ceil(matrix.columns / (32 * tiling.words))
    tiles, steps = (across, down) if tiling.transposed else (down, across)
    step_length, outputs = (
        (tiling.rows, matrix.columns) if tiling.transposed else (32 * tiling.words, matrix.rows)
    )
    groups = math.ceil(tokens / tiling.tokens)
    part_steps = max(_MIN_STEPS, math.ceil(steps / max(1, _TARGET_WARPS // (tiles * groups * tiling.warps))))
    parts = math.ceil(steps / part_steps)

    positions, entries = matrix.positions, matrix.rows * matrix.columns
    instructions = tiling.instructions
    if tiling.instructions_per_round:
        density = round(positions.nnz / positions.numel, 3)
        instructions += tiling.instructions_per_round * expected_rounds(density, tiling.rows * tiling.words)
    padding = down * across * tiling.rows * 32 * tiling.words / entries
    # Indices become a bitmask first, which is written and then read.
    read = _packed_bytes(matrix) + (0 if positions.is_bitmask else 2 / 8)
    partial_sums = 0 if parts == 1 else 2 * torch.float32.itemsize * parts * tokens * outputs / entries
    return FusedPlan(
        tiling,
        programs=tiles * groups,
        parts=parts,
        part_length=part_steps * step_length,
        instructions=groups * padding * instructions,
        bytes=groups * read + partial_sums,
    )


def by_dense_copy(matrix: Matrix, dtype: torch.dtype) -> float:
    """Count the bytes of the dense route: the packed matrix is read, and its copy is written and read."""
    return _packed_bytes(matrix) + 2 * dtype.itemsize


def _packed_bytes(matrix: Matrix) -> float:
    positions = matrix.positions
    return (positions.code.nbytes + positions.nnz * matrix.values.itemsize) / positions.numel


@lru_cache
def expected_rounds(density: float, words: int) -> float:
    """Return the expected rounds of `along_kept_values` for a tile of random 32-bit words.

    That is the number of set bits in the tile's fullest word, rounded up to an even number.
    """
    chances = [math.comb(32, bits) * density**bits * (1 - density) ** (32 - bits) for bits in range(33)]
    return sum(2 * (1 - sum(chances[: done + 1]) ** words) for done in range(0, 32, 2))
