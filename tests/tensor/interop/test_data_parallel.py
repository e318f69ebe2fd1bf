"""`nn.DataParallel` on a packed model: with its C++ replayed on the CPU, and on two GPUs if there are."""

import ctypes

import pytest
import torch
from torch import nn
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors

from sparsetensor.compat.torch_private import no_torch_function
from tests import architectures
from tests.recording_cuda import recording_cuda
from tests.reference import assert_close, assert_equal, pair, train_both, twins


def broadcast_by_address(tensors, devices, chunk_bytes):
    """Do as PyTorch's C++ does: flatten each chunk, and hand its address to NCCL."""
    copies = [list(tensors), *([] for _ in devices[1:])]
    with no_torch_function():
        for chunk in _take_tensors(tensors, chunk_bytes):
            flat = _flatten_dense_tensors(chunk)
            assert flat.data_ptr() != 0
            for device, received in zip(devices[1:], copies[1:]):
                copy = torch.empty(flat.shape, dtype=flat.dtype, device=f"cuda:{device}")
                ctypes.memmove(copy.data_ptr(), flat.data_ptr(), flat.nbytes)
                received += [part.data for part in _unflatten_dense_tensors(copy, chunk)]
    return copies


def reduce_by_address(tensors, destination):
    assert all(type(tensor) is torch.Tensor for tensor in tensors)
    return sum(tensors)


class Replicated(nn.Module):
    """Runs half of each batch on each of two replicas, which PyTorch makes as for `nn.DataParallel`.

    Both are on one device, since autograd cannot bring a gradient back to another of the stand-in's.
    """

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        replicas = nn.parallel.replicate(self.module, [0, 0], detach=not torch.is_grad_enabled())
        return torch.cat([replica(half) for replica, half in zip(replicas, x.chunk(2), strict=True)])


@pytest.mark.equivalence
@pytest.mark.parametrize("chunk_bytes", [1, 2**20], ids=["each weight alone", "all together"])
@pytest.mark.parametrize("name", ["linear", "conv", "tied"])
def test_replicas_train_as_the_reference(name, chunk_bytes, monkeypatch):
    def broadcast(tensors, devices, _):
        return broadcast_by_address(tensors, devices, chunk_bytes)

    monkeypatch.setattr(torch._C, "_broadcast_coalesced", broadcast, raising=False)
    monkeypatch.setattr(nn.parallel.comm, "reduce_add", reduce_by_address)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: tensor.device.index)
    with recording_cuda():
        model, make_inputs = architectures.build(name, device="cuda:0")
        model, reference = twins(model)
        train_both(Replicated(model), reference, lambda: make_inputs()[:2], steps=2)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                x = make_inputs()
                assert_close(Replicated(model)(x), reference.model(x), ulps=256)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_tensor_that_is_flattened_alone_has_memory(mode):
    tensor, dense = pair((3, 4))
    with mode():
        for ours, theirs in ((tensor, dense), (tensor.t(), dense.t())):
            flat = _flatten_dense_tensors([ours])
            assert type(flat) is torch.Tensor
            assert_equal(flat, theirs.flatten())
    assert _flatten_dense_tensors([dense]).data_ptr() == dense.data_ptr()


@pytest.mark.equivalence
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_data_parallel_with_a_weight_that_fills_a_chunk():
    model = nn.Sequential(nn.Linear(2048, 1024), nn.Tanh(), nn.Linear(1024, 8)).to("cuda:0", torch.float64)
    model, reference = twins(model)

    def make_inputs():
        return torch.randn(4, 2048, dtype=torch.float64, device="cuda:0")

    train_both(nn.DataParallel(model, [0, 1]), reference, make_inputs, ulps=4096)
