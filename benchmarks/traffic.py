"""Bytes on the link in one DDP step of GPT-29M on two ranks, as Linux counts them on gloo's sockets."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from examples.byte_gpt import GPT
from sparsetensor.distributed import PackedState, packed_allreduce_hook
from tests.processes import run_ranks, tcp_bytes_received

from .table import Table
from .workloads import prepared

PEERS = {"dense DDP": "dense", "ours, 90%": "ours"}


def _count(rank: int, folder: str) -> None:
    received = {}
    for label, peer in PEERS.items():
        ddp = DistributedDataParallel(prepared(GPT(), peer, 0.9))
        if peer == "ours":
            ddp.register_comm_hook(PackedState(), packed_allreduce_hook)
        for _ in range(3):  # The first checks the masks, and the second regroups the buckets.
            before = tcp_bytes_received()
            dist.barrier()
            ddp(torch.randint(256, (1, 17))).backward()
            received[label] = tcp_bytes_received() - before
    Path(folder, f"{rank}.json").write_text(json.dumps(received))


def run() -> Iterator[Table]:
    if sys.platform != "linux":
        return
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(_count, folder)
        ranks = [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    totals = {label: sum(rank[label] for rank in ranks) for label in PEERS}
    rows = [{"peer": k, "MB a step": v / 1e6, "of dense": v / totals["dense DDP"]} for k, v in totals.items()]
    yield Table("Traffic, GPT-29M on two ranks, both directions", rows)
