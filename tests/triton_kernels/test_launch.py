"""Prepared launches are those that Triton would make, and a CUDA graph replays on no stale mask."""

import pytest
import torch
from torch import nn

import sparsetensor as st
from sparsetensor.tensor import pattern as patterns
from sparsetensor.tensor.pattern import Pattern
from tests.processes import run_python
from tests.reference import DEVICE, assert_close, assert_equal, twins

pytest.importorskip("triton")


def test_launches_through_tritons_real_path():
    source = """
        from tests.triton_kernels import launches

        launches.check_a_prepared_launch_is_tritons_own()
        launches.check_a_layer_binds_nothing_after_its_first_call()
        launches.check_a_mask_that_changes_under_a_graph_is_reported()
    """
    run_python(source, TRITON_INTERPRET=None)


@pytest.mark.parametrize("nnz", [50, 5000])
def test_an_op_in_a_cuda_graph_reads_the_mask_from_its_input_alone(nnz, monkeypatch):
    """A replay finds another mask at the address that it captured, once the allocator has reused that."""
    numel = 3 * 4096 + nnz
    first, second = (
        Pattern.from_mask(mask.to(DEVICE))
        for mask in (torch.arange(numel) < nnz, torch.arange(numel) >= numel - nnz)
    )
    values = torch.cat([torch.randn(nnz), torch.zeros(1)]).to(DEVICE)
    with st.backend("triton"):
        first.scatter(values)
        expected = second.scatter(values)
        first.code.copy_(second.code)
        monkeypatch.setattr(patterns, "_is_being_captured", lambda code: True)
        monkeypatch.setattr(patterns, "checksum", None)  # Checking a mask would wait for the device.
        for code in (first.code, first.code.clone()):
            arguments = code, numel, nnz + 1, values, 0, numel, values.dtype
            assert_equal(torch.ops.sparsetensor.scatter(*arguments, for_backward=False), expected)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("density", [0.5, 0.02])
@pytest.mark.parametrize("tokens", [1, 64])
@torch.no_grad()
def test_the_compilers_cuda_graphs_follow_new_masks(density, tokens):
    torch.compiler.reset()
    start, kept = nn.Linear(1024, 64, device=DEVICE), torch.rand(64, 1024, device=DEVICE) < density
    x, model = torch.randn(tokens, 1024, device=DEVICE), nn.Linear(1024, 64, device=DEVICE)
    compiled = torch.compile(model, mode="reduce-overhead")
    for shift in range(3):
        st.densify(model).load_state_dict(start.state_dict())
        _, reference = twins(model, {"weight": kept.roll(shift * 5000)})
        for _ in range(4):
            assert_close(compiled(x), reference.model(x))
