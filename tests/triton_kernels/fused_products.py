"""Checks of the fused products' compiled code. Each runs in a process that does not interpret kernels."""

import re
from unittest import mock

import pytest
import torch
import triton

from benchmarks import product_counts
from benchmarks.idle_driver import idle_gpu
from sparsetensor.backends import Positions
from sparsetensor.backends.triton_costs import tilings_on


def _spilled_bytes(binary, target):
    if target.startswith("sm_"):
        usage = product_counts.cuobjdump(binary, "-res-usage")
        return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))
    # The binary's notes are MessagePack, in which a zero is one byte.
    return binary.split(b".private_segment_fixed_size", 1)[1][0]


def _tilings_for(target, dtype):
    """Return the tilings among which a product on this GPU chooses."""
    capability = divmod(int(target[3:]), 10) if target.startswith("sm_") else (9, 4)
    with mock.patch.object(torch.cuda, "get_device_capability", lambda device: capability):
        return tilings_on(torch.device("cuda", 0), dtype.itemsize)


def check_no_spills(target):
    """Compile each tiling for bfloat16, for float32, and for the worst case: indices, autocast, odd sizes."""
    odd = product_counts.described_matrix(0.99, torch.float32, columns=1001)
    indices = Positions(torch.arange(100), odd.positions.numel, 100, is_bitmask=False)
    cases = [
        (product_counts.described_matrix(0.5, dtype), dtype) for dtype in (torch.bfloat16, torch.float32)
    ]
    with idle_gpu(target) as driver:
        for matrix, dtype in [*cases, (odd._replace(positions=indices, start=7), torch.float16)]:
            for tiling in _tilings_for(target, dtype):
                product_counts.launch(tiling, matrix, dtype)
    kernels = {"along_rows", "along_kept_values", "across_rows", "add_parts", "mark_indices"}
    assert {kernel.name for kernel in driver.loaded} == kernels
    assert [kernel.name for kernel in driver.loaded if _spilled_bytes(kernel.binary, target)] == []


def check_counts():
    for tiling, counted in product_counts.all_counts():
        expected = pytest.approx((tiling.instructions, tiling.instructions_per_round), rel=0.15)
        assert (counted.instructions, counted.instructions_per_round) == expected, (
            tiling,
            triton.__version__,
        )
