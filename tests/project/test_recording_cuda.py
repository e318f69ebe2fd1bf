"""The stand-in for torch.cuda must see what the tests that use it rely on."""

import copy
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import sparsetensor as st
from tests.recording_cuda import recording_cuda

SECOND = torch.device("cuda:1")


def test_each_thread_starts_on_the_first_device():
    with recording_cuda() as cuda, ThreadPoolExecutor() as pool:
        torch.cuda.set_device(1)
        here, there = torch.ones(2, device="cuda"), pool.submit(torch.ones, 2, device="cuda").result()
        assert ((here * 2).device, there.device, here.cpu().device) == tuple(
            map(torch.device, ("cuda:1", "cuda:0", "cpu"))
        )
    assert [call.current_device.index for call in cuda.named("ones")] == [1, 0]
    assert here.is_cpu


def test_a_missing_wait_is_a_race():
    with recording_cuda() as cuda:
        x, side = torch.ones(4, device=SECOND), torch.cuda.Stream(SECOND)
        with torch.cuda.stream(side):
            x.sin()
            side.wait_stream(torch.cuda.default_stream(SECOND))
            host = torch.empty(4, pin_memory=True).copy_(x, non_blocking=True)
        assert host.is_pinned() and not cuda.is_written(host)
        side.record_event().synchronize()
        assert cuda.is_written(host)
    assert [(call.name, call.stream) for call in cuda.races] == [("sin", side)]
    assert [call.nbytes for call in cuda.named("pin")] == [16]


def test_a_packed_model_trains_as_on_the_host():
    def step(model, device):
        model.to(device)(torch.ones(3, 8, device=device)).square().sum().backward()
        torch.optim.AdamW(model.parameters(), lr=0.1).step()
        assert model.weight.grad.device == model.weight._packed.pattern.device == device
        return model.weight.detach().cpu().to_dense()

    model = st.sparsify(nn.Linear(8, 8), {"weight": torch.rand(8, 8) < 0.5})
    expected = step(copy.deepcopy(model), torch.device("cpu"))
    with recording_cuda() as cuda:
        torch.testing.assert_close(step(model, SECOND), expected)
    assert {call.stream.device for call in cuda.calls} == {SECOND} and not cuda.races
