"""One message through a Channel, against the transport's own send into a new buffer."""

import random
from functools import partial

import torch
import torch.distributed as dist

import sparsetensor as st

from .. import network
from ..table import Row, Table, ratio
from ..timing import Timed, Timing

# One sequence of 2,048 tokens at width 2,048.
SHAPE = 2048, 2048
# `Channel`'s name for each transport, and the table's.
TRANSPORTS = {"torch": "gloo", "mpi": "MPI"}
_RAW = "raw send"


def _send_raw(transport: str, tensor: torch.Tensor) -> None:
    from mpi4py import MPI

    if dist.get_rank() == 0:
        dist.send(tensor, 1) if transport == "torch" else MPI.COMM_WORLD.Send(tensor.numpy(), 1)
    else:
        buffer = torch.empty(SHAPE)
        dist.recv(buffer, 0) if transport == "torch" else MPI.COMM_WORLD.Recv(buffer.numpy(), 0)


def _send_through(channel: st.pipeline.Channel, tensor: torch.Tensor) -> None:
    (channel.send(tensor, 1) if channel.rank == 0 else channel.receive(0)).wait()


def _take_turns(sends: dict[str, Timed], count: int) -> tuple[dict[str, Timing], dict[str, int]]:
    """Return the times of each send, and the bytes of its last turn."""
    # A send is faster after one of the same tensor, so both ranks shuffle the order alike.
    orders = [random.Random(turn).sample(list(sends), len(sends)) for turn in range(count)]
    turns = [{name: network.measure_call(sends[name]) for name in order} for order in orders]
    times = {name: Timing([turn[name].seconds for turn in turns[2:]]) for name in sends}
    return times, {name: turns[-1][name].received_bytes for name in sends}


def measure(rounds: int) -> list[Table]:
    table = Table("messages", "One fp32 message of 16.8 MB: its bytes and time over a raw send's")
    dense, keep = torch.randn(SHAPE), torch.rand(SHAPE) < 0.1
    kinds = {
        "no zeros": dense,
        "half zeros": dense.relu(),
        "90% zeros": dense.where(keep, 0),
        "a `SparseTensor` at 90%": st.SparseTensor.from_dense(dense, keep),
    }
    for transport, transport_name in TRANSPORTS.items():
        with st.pipeline.Channel(transport) as channel:
            sends: dict[str, Timed] = {_RAW: partial(_send_raw, transport, dense)}
            sends |= {kind: partial(_send_through, channel, tensor) for kind, tensor in kinds.items()}
            rows: dict[str, Row] = {name: {"Transport": transport_name, "Message": name} for name in sends}
            for link, rate in network.LINKS.items():
                network.limit(rate)
                # Without a limit the times scatter widely: the median of 50 turns moves by a tenth.
                times, sizes = _take_turns(sends, rounds * (10 if rate else 80))
                for name, row in rows.items():
                    row.setdefault("Bytes", sizes[name] / sizes[_RAW])  # Those on the first, slowest link.
                    row[link] = times[name] if name == _RAW else ratio(times[name].over(times[_RAW]))
        table.rows += rows.values()
    return [table]
