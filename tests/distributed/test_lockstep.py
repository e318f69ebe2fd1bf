"""On a GPU, comparing the ranks' batches waits for the device only at the first call."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from sparsetensor.distributed.lockstep import keep_in_lockstep
from tests.processes import run_ranks
from tests.recording_cuda import recording_cuda


def later_batches_are_compared_on_the_gpu(rank):
    with recording_cuda() as cuda, mock.patch.object(torch.cuda, "set_rng_state") as set_state:
        layer, ids = nn.Identity(), torch.arange(6, device="cuda")
        keep_in_lockstep([layer], SimpleNamespace(device_type="cuda", get_group=lambda: dist.group.WORLD))
        layer(ids)
        cuda.calls.clear()
        layer(ids)
        assert cuda.named("_assert_async") and not cuda.named("Stream.synchronize", "synchronize")
        assert set_state.call_count == 2
        with pytest.raises(RuntimeError, match="different inputs"):
            layer(ids.roll(rank))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion would end a real GPU's process")
def test_later_batches_are_compared_without_a_wait():
    run_ranks(later_batches_are_compared_on_the_gpu)
