"""Every Triton kernel compiles to good code for NVIDIA and AMD GPUs, which need not be present."""

import json

import pytest

from tests.processes import run_python

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90", "sm_100", "gfx942"])
def test_kernels_compile_with_wide_stores_and_no_spills(target):
    source = f"from tests.triton_kernels.compile_for_gpus import report; report({target!r})"
    rows = json.loads(run_python(source, TRITON_INTERPRET=None))
    assert {row["kernel"] for row in rows} == {
        "scatter",
        "gather",
        "bitmask scatter",
        "bitmask gather",
        "threshold_select",
        "threshold_select's copy",
        "mark",
        "count",
        "compress",
        "expand",
    }
    for row in rows:
        assert row["binary_bytes"] > 0 and row["spilled_bytes"] == 0, row
        if row["kernel"] == "scatter":  # The interpreter runs one thread, so it cannot miss the barrier.
            assert row["barrier"] and row["wide_stores"], row
        if row["kernel"].startswith("bitmask"):
            assert row["counts_bits"], row
        if row["kernel"] in ("threshold_select", "bitmask scatter") or (
            row["kernel"] == "gather" and row["value"] in ("fp32", "fp64")
        ):
            assert row["wide_stores"], row


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90", "sm_100", "gfx942"])
def test_fused_products_compile_without_spills(target):
    source = f"from tests.triton_kernels.fused_products import check_no_spills; check_no_spills({target!r})"
    run_python(source, TRITON_INTERPRET=None)


@pytest.mark.slow
def test_the_route_is_chosen_by_the_instructions_that_are_compiled():
    run_python(
        "from tests.triton_kernels.fused_products import check_counts; check_counts()", TRITON_INTERPRET=None
    )
