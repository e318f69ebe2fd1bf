"""Bytes on the link in one step of GPT-29M on two ranks, as Linux counts them on gloo's sockets."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sparsetensor as st
from examples.byte_gpt import GPT
from tests.processes import run_ranks, tcp_bytes_received

from .table import Table
from .workloads import prepared

PEERS = ["dense DDP", "ours under DDP", "dense FSDP2", "ours under FSDP2"]


def _wrapped(peer: str) -> torch.nn.Module:
    ours = peer.startswith("ours")
    model = prepared(GPT(), "ours" if ours else "dense", 0.9)
    if peer.endswith("DDP"):
        ddp = DistributedDataParallel(model)
        if ours:
            st.distributed.register_comm_hook(ddp)
        return ddp
    for module in (*model.blocks, model):
        (st.distributed.fully_shard if ours else fully_shard)(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def _count(rank: int, folder: str) -> None:
    received = {}
    for peer in PEERS:
        model = _wrapped(peer)
        for _ in range(3):  # DDP regroups its buckets in the second.
            before = tcp_bytes_received()
            dist.barrier()
            model(torch.randint(256, (1, 17))).backward()
            received[peer] = tcp_bytes_received() - before
    Path(folder, f"{rank}.json").write_text(json.dumps(received))


def run() -> Iterator[Table]:
    if sys.platform != "linux":
        return
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(_count, folder)
        ranks = [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    totals = {label: sum(rank[label] for rank in ranks) for label in PEERS}
    dense = {peer: totals[f"dense {peer.split()[-1]}"] for peer in PEERS}
    rows = [{"peer": k, "MB a step": v / 1e6, "of dense": v / dense[k]} for k, v in totals.items()]
    yield Table("Traffic, GPT-29M at 90% on two ranks, both directions", rows)
