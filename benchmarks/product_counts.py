"""Count the instructions and bytes of Triton's fused products, in the code that is compiled for sm_90.

Nothing is run or timed, and no GPU is needed.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton

from sparsetensor.backends import Matrix, Positions, triton_costs
from sparsetensor.backends.triton_costs import TILINGS, Kernel, Tiling
from sparsetensor.backends.triton_products import FusedProduct

from .idle_driver import idle_gpu
from .table import Row, Table, formatted

ROWS, COLUMNS = 4096, 14336
SPARSITIES = (0.5, 0.7, 0.9)
_NAMES = {torch.bfloat16: "bf16", torch.float32: "fp32"}


class Count(NamedTuple):
    """What one thread of a kernel executes for each entry of the matrix, as `Tiling` has it."""

    instructions: float
    instructions_per_round: float
    registers: int


def described_matrix(sparsity: float, dtype: torch.dtype, columns: int = COLUMNS) -> Matrix:
    """Return a matrix with the sizes of a real one, whose memory is never touched."""
    numel = ROWS * columns
    code = torch.empty(numel // 32 + numel // 4096 + 2, dtype=torch.int32)
    positions = Positions(code, numel, round(numel * (1 - sparsity)), is_bitmask=True)
    return Matrix(positions, torch.empty(8, dtype=dtype), start=0, rows=ROWS, columns=columns)


def launch(tiling: Tiling, matrix: Matrix, dtype: torch.dtype) -> None:
    """Launch the product as a layer with a bias would. The driver must be an idle one."""
    operand = torch.empty(8, dtype=dtype)
    plan = triton_costs.plan(tiling, matrix, tiling.tokens)
    FusedProduct(matrix, plan, tiling.tokens)(matrix.values, operand, operand, operand)


def cuobjdump(cubin: bytes, *options: str) -> str:
    """Return what the disassembler that Triton ships prints about a binary."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *options, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _loops(listing: str) -> list[range]:
    """Return the instructions of each loop that reads memory, by their numbers, in the order of its end."""
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+([^;]+);", listing)
    loops = []
    for number, instruction in enumerate(instructions):
        if jump := re.search(r"BRA.* 0x([0-9a-f]+)", instruction):
            loops.append(range(int(jump[1], 16) // 16, number + 1))  # An instruction has 16 bytes.
    return [loop for loop in loops if any("LDG" in instructions[number] for number in loop)]


def count(tiling: Tiling, dtype: torch.dtype) -> Count:
    """Compile the kernel and count its main loop. What a program does once, before and after, is left out."""
    with idle_gpu() as driver:
        driver.launches = []
        launch(tiling, described_matrix(0.5, dtype), dtype)
    listing = cuobjdump(driver.launches[0].kernel.binary, "-sass", "-res-usage")
    (registers,) = re.findall(r"REG:(\d+)", listing)
    entries = tiling.rows * tiling.words / tiling.warps
    if tiling.kernel is Kernel.ALONG_KEPT_VALUES:
        two_rounds, outer, *_ = map(len, _loops(listing))
        return Count((outer - two_rounds) / entries, two_rounds / 2 / entries, int(registers))
    return Count(max(map(len, _loops(listing))) / entries, 0, int(registers))


def _row(dtype: torch.dtype, tokens: int, sparsity: float, *, transposed: bool) -> Row:
    matrix = described_matrix(sparsity, dtype)
    tiling = triton_costs.cheapest_plan(matrix, dtype, tokens, transposed=transposed).tiling
    counted = count(tiling, dtype)
    as_compiled = tiling._replace(
        instructions=counted.instructions, instructions_per_round=counted.instructions_per_round
    )
    plan = triton_costs.plan(as_compiled, matrix, tokens)
    return {
        "Product": f"{_NAMES[dtype]}, {'`x @ W`' if transposed else '`x @ W.T`'}",
        "Tokens": str(tokens),
        "Sparsity": f"{sparsity:.0%}",
        "Kernel": f"`{tiling.kernel}`",
        "Registers": str(counted.registers),
        "Instructions": formatted("{:.1f}", plan.instructions),
        "Bytes": formatted("{:.2f}", plan.bytes),
        "Bytes by scatter and GEMM": formatted("{:.2f}", triton_costs.by_dense_copy(matrix, dtype)),
    }


def measure() -> Iterator[Table]:
    cases = [(torch.bfloat16, 1, False), (torch.bfloat16, 16, False), (torch.bfloat16, 1, True)]
    rows = [
        _row(dtype, tokens, sparsity, transposed=transposed)
        for dtype, tokens, transposed in [*cases, (torch.float32, 1, False)]
        for sparsity in SPARSITIES
    ]
    yield Table("counts", f"Counts for each weight of a {ROWS} x {COLUMNS} matrix, on sm_90", rows)


def all_counts() -> Iterator[tuple[Tiling, Count]]:
    """Yield each tiling of `triton_costs.py`, with what it takes as it is compiled now."""
    for dtype in _NAMES:
        for tiling in TILINGS[dtype.itemsize]:
            yield tiling, count(tiling, dtype)
