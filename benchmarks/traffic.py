"""GPT-29M at 90% on two ranks: a step's bytes as Linux counts them on gloo's sockets, and a rank's memory."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sparsetensor as st
from examples.byte_gpt import GPT
from tests.processes import tcp_bytes_received

from .table import Row, Table
from .two_ranks import on_two_ranks
from .workloads import dense_or_packed

SPARSITIES = {"Dense": None, "Ours": 0.9}


class Counts(NamedTuple):
    """One rank's bytes, each by the heading of its column."""

    received_under_ddp: dict[str, float]
    received_under_fsdp: dict[str, float]
    held_a_parameter_under_ddp: dict[str, float]


def _under_ddp(sparsity: float | None) -> DistributedDataParallel:
    ddp = DistributedDataParallel(dense_or_packed(GPT(), sparsity))
    if sparsity:
        st.distributed.register_comm_hook(ddp)
    return ddp


def _under_fsdp(sparsity: float | None) -> nn.Module:
    model = dense_or_packed(GPT(), sparsity)
    shard = st.distributed.fully_shard if sparsity else fully_shard
    for module in (*model.blocks, model):
        shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def _bytes_received_in_a_step(model: nn.Module) -> int:
    for _ in range(3):  # DDP regroups its buckets in the second.
        before = tcp_bytes_received()
        dist.barrier()
        model(torch.randint(256, (1, 17))).backward()
        received = tcp_bytes_received() - before
    return received


def _bytes_held_a_parameter(ddp: DistributedDataParallel) -> float:
    """Count the weights, gradients, AdamW's state and DDP's buckets of a model that has run backward."""
    optimizer = torch.optim.AdamW(ddp.parameters(), fused=True)
    optimizer.step()
    summary = st.summary(ddp.module, optimizer)
    buckets = sum(bucket.buffer().nbytes for bucket in ddp.reducer._get_zeros_like_grad_buckets())
    return (summary.packed_bytes + buckets) / summary.numel


def _count(rank: int) -> Counts:
    counts = Counts({}, {}, {})
    for column, sparsity in SPARSITIES.items():
        ddp = _under_ddp(sparsity)
        counts.received_under_ddp[column] = _bytes_received_in_a_step(ddp)
        counts.held_a_parameter_under_ddp[column] = _bytes_held_a_parameter(ddp)
    for column, sparsity in SPARSITIES.items():
        counts.received_under_fsdp[column] = _bytes_received_in_a_step(_under_fsdp(sparsity))
    return counts


def _device_bytes_a_parameter_under_offload() -> float:
    """Count the bfloat16 weights and gradients, which are all that `HostOffload` leaves on the device."""
    model = dense_or_packed(GPT().to(torch.bfloat16), SPARSITIES["Ours"])
    model(torch.randint(256, (1, 17))).backward()
    st.optim.HostOffload(model.parameters(), torch.optim.AdamW).step()
    summary = st.summary(model)
    return summary.packed_bytes / summary.numel


def _with_ratio(figures: dict[str, float]) -> Row:
    return {**figures, "Ratio": figures["Ours"] / figures["Dense"]}


def measure() -> Iterator[Table]:
    if sys.platform != "linux":
        return
    first, second = on_two_ranks(_count)
    received = {
        "DDP": (first.received_under_ddp, second.received_under_ddp),
        "FSDP2": (first.received_under_fsdp, second.received_under_fsdp),
    }
    traffic = Table("traffic", "Traffic, GPT-29M at 90% on two ranks, both directions")
    for name, ranks in received.items():
        megabytes = {column: sum(rank[column] for rank in ranks) / 1e6 for column in SPARSITIES}
        traffic.rows.append({"MB per step": name, **_with_ratio(megabytes)})
    yield traffic
    held = {
        "DDP, with AdamW and buckets": _with_ratio(first.held_a_parameter_under_ddp),
        "Host offload, on the device, in bf16": {"Ours": _device_bytes_a_parameter_under_offload()},
    }
    rows = [{"Bytes per parameter": name, **cells} for name, cells in held.items()]
    yield Table("memory", "A rank's memory, GPT-29M at 90%", rows)
