"""Checks of Triton's real launch path, over an idle driver, for a process that does not interpret kernels."""

from unittest import mock

import pytest
import torch
import triton
from torch import nn

import sparsetensor as st
from benchmarks.idle_driver import idle_gpu
from sparsetensor.backends import triton_backend
from sparsetensor.tensor.pattern import Pattern


def packed_layer(inputs=1024, outputs=16):
    with st.backend("torch"):
        return st.sparsify(nn.Linear(inputs, outputs), {"weight": torch.rand(outputs, inputs) < 0.5})


def check_a_prepared_launch_is_tritons_own():
    pattern = Pattern.from_mask(torch.rand(5000) < 0.5)
    values, out = torch.empty(pattern.slots + 1), torch.empty(5000)
    with idle_gpu() as driver:
        scatter, driver.launches = triton_backend._prepare_scatter(pattern, 0, 5000), []
        for driver.stream, first in [(0, 0), (0, 0), (0, 1), (7, 0)]:
            with mock.patch("torch.cuda.is_current_stream_capturing", lambda: False):
                scatter(values[first:], out)
        bound, prepared, unaligned, on_a_stream = driver.launches
        assert prepared == bound and on_a_stream == bound._replace(stream=7)
        assert unaligned.kernel is not bound.kernel and unaligned.arguments[0] == values.data_ptr() + 4
        own, driver.device, driver.stream = driver.device, 9, 0
        with mock.patch("torch.cuda.device", lambda index: mock.patch.object(driver, "device", index)):
            scatter(values, out)
        assert driver.launches[-1] == bound and bound.device == own

        driver.device, seen = own, []
        triton.knobs.runtime.launch_enter_hook.add(seen.append)
        scatter(values, out)
        triton.knobs.runtime.launch_enter_hook.remove(seen.append)
        assert [launch.get()["name"] for launch in seen] == ["_scatter_kernel"]


def check_a_layer_binds_nothing_after_its_first_call():
    layer = packed_layer()

    def launched():
        driver.launches = []
        layer(torch.zeros(24, 1024, requires_grad=True)).sum().backward()
        with torch.no_grad():
            layer(torch.zeros(1, 1024))
        return [launch.kernel.name for launch in driver.launches]

    with idle_gpu() as driver:
        launched()
        with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("bound again")):
            assert launched() == ["_scatter_kernel", "_scatter_kernel", "_gather_kernel", "along_rows"]


def check_a_mask_that_changes_under_a_graph_is_reported():
    for tokens in (1, 24):
        layer, x = packed_layer(), torch.zeros(tokens, 1024)
        with idle_gpu() as driver, torch.no_grad():
            layer(x)
            driver.stream = 7
            with mock.patch("torch.cuda.is_current_stream_capturing", lambda: True):
                layer(x)
        with st.backend("torch"), pytest.warns(st.SparsityWarning, match="'weight'.*capture it again"):
            st.densify(layer) if tokens == 1 else st.sparsify(layer, {"weight": torch.rand(16, 1024) < 0.2})
