"""Gloo groups that stand where NCCL's will, and hold their caller to NCCL's rules at their hardest.

Use it inside `recording_cuda`. It shows logic, not hardware.

- A rank runs one NCCL call at a time, and the call returns only when the peers have made theirs. That is how
  NCCL behaves while it makes a communicator, or when something synchronises the device between two launches.
  So ranks that launch in different orders deadlock here, which gloo's timeout turns into an error.
- There are no tags: calls match by their order, and must agree in size.
- Tensors must be on the rank's one GPU, and no two ranks may have the same.
- The default group is bound to a device. A group made while it is has one communicator, not one a pair.
- The work runs on a stream of its own, after the current one. `wait` holds up only the current stream.
"""

import threading
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

_PATIENCE = timedelta(seconds=60)


class Group:
    """One NCCL group.

    Attributes:
        transfers: for each call, its name, the peer's global rank or None, and its size in bytes.
        aborted: whether `abort` was called.
    """

    def __init__(self, gloo, ranks, cuda, device_lock, is_eager):
        self._gloo, self._ranks, self._cuda, self._device_lock = gloo, ranks, cuda, device_lock
        self.transfers, self.aborted, self._streams = [], False, {}
        self._is_eager = is_eager

    def send(self, tensors, peer, tag):
        return self._point_to_point("send", self._gloo.send, *tensors, peer, tag)

    def recv(self, tensors, peer, tag):
        return self._point_to_point("recv", self._gloo.recv, *tensors, peer, tag)

    def allreduce(self, tensors, options):
        (tensor,) = tensors
        with self._kernel("allreduce", tensor, None) as work:
            calls = [self._describe(tensor) for _ in self._ranks]
            dist.all_gather(calls, self._describe(tensor), group=self._gloo)
            self._check_match(calls)
            self._gloo.allreduce(tensors, options).wait()
        return work

    def abort(self):
        self.aborted = True

    def _point_to_point(self, name, call, tensor, peer, tag):
        assert tag == 0, "NCCL ignores tags"
        assert not self._is_eager, "one communicator would serialise the transfers with all peers"
        assert torch.cuda.current_stream() is not torch.cuda.default_stream(), "it would wait for compute"
        with self._kernel(name, tensor, self._ranks[peer]) as work:
            ours, theirs = self._describe(tensor), self._describe(tensor)
            for exchange in [self._gloo.send([ours], peer, 1), self._gloo.recv([theirs], peer, 1)]:
                exchange.wait()
            self._check_match([ours, theirs])
            call([tensor], peer, 0).wait()
        return work

    @staticmethod
    def _describe(tensor):
        return torch.tensor([tensor.nbytes, tensor.device.index])

    @staticmethod
    def _check_match(calls):
        sizes, gpus = torch.stack(calls).t().tolist()
        assert len(set(sizes)) == 1, f"the calls differ in size: {sizes}"
        assert len(set(gpus)) == len(gpus), "NCCL refuses two ranks on one GPU"

    @contextmanager
    def _kernel(self, name, tensor, peer):
        assert not self.aborted and tensor.is_cuda and tensor.is_contiguous()
        stream, end = self._streams.setdefault(peer, torch.cuda.Stream(tensor.device)), torch.cuda.Event()
        assert stream.device == tensor.device, "a communicator has one device"
        stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with self._device_lock, torch.cuda.stream(stream):
            yield SimpleNamespace(wait=lambda: end.wait(torch.cuda.current_stream(tensor.device)))
            self._cuda.queue(f"nccl {name}", tensor.device, [tensor], [] if name == "send" else [tensor])
            end.record()
            self.transfers.append((name, peer, tensor.nbytes))


@contextmanager
def strict_nccl(cuda):
    """Pretend that the default group has NCCL, and yield the list of this rank's new NCCL groups."""
    groups, device_lock, new_group = [], threading.Lock(), dist.new_group

    def new_strict_group(ranks, timeout, backend):
        bound, world.bound_device_id = world.bound_device_id, None  # Gloo itself cannot be bound to a GPU.
        gloo = new_group(ranks, *((_PATIENCE, "gloo") if "nccl" in backend else (timeout, backend)))
        world.bound_device_id = bound
        if "nccl" not in backend or dist.get_rank() not in ranks:
            return gloo
        groups.append(Group(gloo, sorted(ranks), cuda, device_lock, is_eager=bound is not None))
        return groups[-1]

    world = dist.group.WORLD
    world.bound_device_id = device = torch.device("cuda", 0)
    with mock.patch.multiple(dist, new_group=new_strict_group, get_backend_config=lambda: "cuda:nccl"):
        yield groups
    assert world.bound_device_id == device
    world.bound_device_id = None
