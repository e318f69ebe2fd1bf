"""A process group of one rank, for objects that need a group but no peer."""

import os
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist


@contextmanager
def single_rank():
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=loopback):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()
