"""The check under torchrun or mpiexec: process group setup, and test cases for DDP's hook and for `Channel`.

Each case communicates over its own process group, with a timeout. So if a rank fails in the middle of a case,
the default group stays in sync, and the ranks can still exchange their results over it.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..tensor import SparseTensor
from . import training
from .cases import Case, Skipped, WrongNumber, describe, expect
from .target import Target

_Value = TypeVar("_Value")

# How long a rank waits for the others inside a case, and between cases, where they may be compiling.
CASE_SECONDS, _BETWEEN_CASES_SECONDS = 60, 600
# Each MPI launcher gives the number of ranks in one of these environment variables.
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


class Ranks(NamedTuple):
    """This process's place among the ranks. `transport` is for `Channel`, and None without a launcher."""

    transport: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    def gather(self, value: _Value) -> list[_Value]:
        """Return every rank's value. This is a collective."""
        values = [value] * self.size
        if self.transport is not None:
            try:
                dist.all_gather_object(values, value)
            except RuntimeError as error:
                raise ConnectionError(f"rank {self.rank} lost another rank: {describe(error)}") from None
        return values


def _rendezvous_by_torchrun() -> tuple[Ranks, "dist.Store", int]:
    """Return this rank's place, a store that all ranks share, and the number of ranks on this machine."""
    store, rank, size = next(dist.rendezvous("env://"))
    ranks = Ranks("torch", rank=rank, size=size, local_rank=int(os.environ["LOCAL_RANK"]))
    # torchrun's store outlives a restart, and still holds the addresses of the ranks that are gone.
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    return ranks, store, int(os.environ["LOCAL_WORLD_SIZE"])


def _rendezvous_by_mpi() -> tuple[Ranks, "dist.Store", int]:
    """Return the same as `_rendezvous_by_torchrun`. Rank 0 opens the store, and sends its port over MPI."""
    try:
        from mpi4py.MPI import COMM_WORLD as world
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            f"under mpiexec the check needs mpi4py and an MPI library: {describe(error)}"
        ) from None
    if world.size == 1:
        raise ValueError("MPI sees this rank alone: use the mpiexec of the library that mpi4py loads")
    hosts, own = world.allgather(socket.gethostname()), socket.gethostname()
    address = "127.0.0.1" if set(hosts) == {own} else hosts[0]
    server = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False) if world.rank == 0 else None
    port = world.bcast(None if server is None else server.port)
    ranks = Ranks("mpi", rank=world.rank, size=world.size, local_rank=hosts[: world.rank].count(own))
    return ranks, dist.TCPStore(address, port) if server is None else server, hosts.count(own)


@contextmanager
def joined() -> Iterator[Ranks]:
    """Create the default process group, if torchrun or mpiexec started this process. Yields its `Ranks`."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        ranks, store, neighbours = _rendezvous_by_torchrun()
    elif any(int(os.environ.get(name) or 1) > 1 for name in _MPI_SIZES):
        ranks, store, neighbours = _rendezvous_by_mpi()
    else:
        yield Ranks()
        return
    # NCCL refuses two ranks on one GPU.
    by_nccl = dist.is_nccl_available() and torch.cuda.device_count() >= neighbours
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if by_nccl else "gloo",
        store=store,
        rank=ranks.rank,
        world_size=ranks.size,
        timeout=timedelta(seconds=_BETWEEN_CASES_SECONDS),
    )
    try:
        yield ranks
    finally:
        dist.destroy_process_group()


def _hook(target: Target, dtype: torch.dtype, *, ranks: Ranks) -> None:
    """Train under DDP with different inputs per rank, and compare with a dense model that sees them all."""
    from ..distributed import register_comm_hook

    group = dist.new_group(timeout=timedelta(seconds=CASE_SECONDS))
    models = training.ModelPair(target.device)
    batches = models.batches(ranks.size)
    ddp = torch.nn.parallel.DistributedDataParallel(models.packed, process_group=group)
    traffic = register_comm_hook(ddp)
    training.train(ddp, training.sgd, batches[:, ranks.rank], dtype)
    training.train(models.reference, training.sgd, batches, dtype)
    models.expect_same_updates(dtype)
    if not 0 < traffic.bytes_sent < traffic.bytes_dense / 2:
        raise WrongNumber(f"the hook sent {traffic.bytes_sent:,} bytes in place of {traffic.bytes_dense:,}")


def _channel(target: Target, dtype: torch.dtype, *, ranks: Ranks) -> None:
    """Send a dense, a mostly zero and a packed tensor to the next rank in a ring.

    This is done twice, because a mask is sent only the first time.
    """
    from ..pipeline import Channel

    if ranks.size == 1:
        raise Skipped("a channel needs two ranks")
    after, before = (ranks.rank + 1) % ranks.size, (ranks.rank - 1) % ranks.size
    kept = torch.rand(129, 257) < 0.1
    with Channel(ranks.transport, device=target.device, timeout=CASE_SECONDS) as channel:
        for by_rank in torch.randn(2, ranks.size, *kept.shape).to(dtype):
            own, theirs = by_rank[ranks.rank].to(target.device), by_rank[before]
            packed = SparseTensor.from_dense(own, kept.to(target.device))
            sending = channel.send({"dense": own, "mostly zero": packed.to_dense(), "packed": packed}, after)
            message = channel.receive(before).wait()
            sending.wait()
            assert isinstance(message, dict)
            for form, tensor in message.items():
                assert isinstance(tensor, torch.Tensor)
                if tensor.device != target.device:
                    raise WrongNumber(f"the {form} tensor arrived on {tensor.device}")
                expect(f"the {form} tensor", tensor.to_dense(), theirs if form == "dense" else theirs * kept)


def cases(ranks: Ranks) -> Iterator[Case]:
    if ranks.transport is not None:
        yield Case("hook", "", [torch.float32], partial(_hook, ranks=ranks))
        yield Case("channel", "", [torch.float32, torch.bfloat16], partial(_channel, ranks=ranks))
