"""Pruning a large packed weight again, which goes a piece at a time."""

import json
import sys

import pytest
import torch
from torch import nn

import sparsetensor as st
from sparsetensor.backends.positions import PIECE
from tests.processes import run_python
from tests.reference import DEVICE


@pytest.mark.parametrize(("first", "second"), [(0.5, 0.2), (0.01, 0.5), (0.5, 0.01), (1, 0.5), (0.5, 1)])
def test_a_new_mask_keeps_the_values_and_the_state_that_both_masks_keep(first, second):
    layer = nn.Embedding(PIECE // 1001 + 3, 1001, device=DEVICE)
    old, new = (torch.rand_like(layer.weight) < density for density in (first, second))
    expected = layer.weight.detach() * (old & new)
    optimizer = torch.optim.SGD(st.sparsify(layer, {"weight": old}).parameters(), momentum=0.9)
    optimizer.state[layer.weight]["momentum_buffer"] = layer.weight.detach() + 1
    st.sparsify(layer, {"weight": new}, optimizer=optimizer)
    assert torch.equal(layer.weight.to_dense(), expected) and torch.equal(layer.weight.mask(), new)
    assert torch.equal(optimizer.state[layer.weight]["momentum_buffer"].to_dense(), (expected + 1) * new)


@pytest.mark.parametrize("transposed", [False, True])
def test_pruned_entries_go_before_kept_zeros_in_every_piece(transposed):
    layer, weight = nn.Module(), torch.zeros(1500, 1500, device=DEVICE)
    layer.weight = nn.Parameter(weight.T if transposed else weight)
    mask = torch.rand(1500, 1500, device=DEVICE) < 0.3
    st.sparsify(layer, {"weight": mask})
    assert torch.equal(st.pruning.magnitude(layer, int((~mask).sum()) / mask.numel())["weight"], mask)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_pruning_again_peaks_no_higher_than_pruning_a_dense_weight():
    source = r"""
        import re, torch, sparsetensor as st
        from pathlib import Path

        def resident(field):
            return 1024 * int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])

        def peak(layer, sparsity):
            Path("/proc/self/clear_refs").write_text("5")
            before = resident("VmRSS")
            st.sparsify(layer, st.pruning.magnitude(layer, sparsity, budget="uniform"))
            return (resident("VmHWM") - before) / (4 * layer.weight.numel())

        for rows in (5_000, 40_000):  # The first round compiles the kernels.
            layer = torch.nn.Embedding(rows, 1024)
            peaks = [peak(layer, 0.5), peak(layer, 0.9)]
        print(peaks)
    """
    # With a fixed threshold, glibc gives every large block back at once.
    dense, packed = json.loads(run_python(source, MALLOC_MMAP_THRESHOLD_="1000000"))
    assert 1 < packed <= dense + 0.02 and dense < 1.8
