"""DDP steps of GPT-29M on two CPU ranks, over a loopback link whose rate is limited."""

import copy
import enum
from functools import partial

import torch
from matplotlib.figure import Figure
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import sparsetensor as st
from examples.byte_gpt import GPT

from . import network
from .network import LINKS, Measurement
from .run import Run, command_line
from .table import Row, Table, ratio
from .timing import Timing, take_half_the_cores
from .two_ranks import on_two_ranks
from .workloads import dense_or_packed


class Exchange(enum.StrEnum):
    """How the ranks exchange their gradients. The value names its row."""

    DENSE = "dense DDP"
    FP16 = "fp16 hook"
    POWER_SGD = "PowerSGD, rank 4"
    TOP_K = "top-k, unpruned"
    PACKED = "ours, 90%"
    PACKED_BF16 = "ours, 90%, bf16 wire"


_PACKED = (Exchange.PACKED, Exchange.PACKED_BF16)
# For each link, a list of rounds.
Rounds = dict[str, list[dict[Exchange, Measurement]]]


def _wrapped(exchange: Exchange, start: torch.nn.Module) -> DistributedDataParallel:
    """Return a copy of the model under DDP, with the exchange's hook."""
    torch.manual_seed(0)
    model = dense_or_packed(copy.deepcopy(start), 0.9 if exchange in _PACKED else None)
    # PowerSGD starts collectives from callbacks, which on gloo is safe only with a single bucket.
    ddp = DistributedDataParallel(model, bucket_cap_mb=1000 if exchange is Exchange.POWER_SGD else None)
    if exchange is Exchange.FP16:
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif exchange is Exchange.POWER_SGD:
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif exchange is Exchange.TOP_K:
        st.distributed.register_comm_hook(ddp, st.distributed.TopKState(density=0.001))
    elif exchange in _PACKED:
        wire_dtype = torch.bfloat16 if exchange is Exchange.PACKED_BF16 else None
        st.distributed.register_comm_hook(ddp, st.distributed.PackedState(wire_dtype=wire_dtype))
    return ddp


def _measure(rank: int, rounds: int) -> Rounds:
    take_half_the_cores()
    start = GPT()
    models = {exchange: _wrapped(exchange, start) for exchange in Exchange}
    optimizers = {key: torch.optim.AdamW(ddp.parameters(), 1e-4, fused=True) for key, ddp in models.items()}
    text = torch.randint(256, (4, 129), generator=torch.Generator().manual_seed(rank))

    def step(exchange: Exchange) -> None:
        optimizers[exchange].zero_grad()
        models[exchange](text).backward()
        optimizers[exchange].step()

    for exchange in list(Exchange) * 3:  # Kernels compile, buckets regroup, and PowerSGD starts.
        step(exchange)
    measured = {}
    for link, rate in LINKS.items():
        network.limit(rate)
        measured[link] = [
            {exchange: network.measure_call(partial(step, exchange)) for exchange in Exchange}
            for _ in range(rounds)
        ]
    return measured


def tables(measured: Rounds) -> tuple[Table, Table]:
    """Return the table of each exchange's bytes and times, and the table of its speed-ups on every link."""
    steps = Table("steps", "GPT-29M, two ranks, 4 x 128 tokens each")
    speed_ups = Table("speed-ups", "Speed-up over dense DDP")

    def timing(link: str, exchange: Exchange) -> Timing:
        return Timing([one[exchange].seconds for one in measured[link]])

    for exchange in Exchange:
        name: Row = {"GPT-29M": exchange.value}
        times = {link: timing(link, exchange) for link in LINKS}
        gains = {link: ratio(timing(link, Exchange.DENSE).over(times[link])) for link in LINKS}
        megabytes = measured["Unlimited"][-1][exchange].received_bytes / 1e6
        steps.rows.append(
            {**name, "MB per step": megabytes, **times, "Speed-up at 1 Gbit/s": gains["1 Gbit/s"]}
        )
        speed_ups.rows.append(name | gains)
    return steps, speed_ups


def _plot(table: Table) -> Figure:
    figure = Figure((11, 3.4), layout="constrained")
    *time_panels, bytes_panel = figure.subplots(1, len(LINKS) + 1, sharey=True)
    names = [exchange.value for exchange in Exchange]
    colours = ["C0" if exchange in (*_PACKED, Exchange.TOP_K) else "gray" for exchange in Exchange]
    slowest = max(row[link].median for row in table.rows for link in LINKS)
    for axes, link in zip(time_panels, LINKS):
        axes.bar_label(axes.barh(names, [row[link].median for row in table.rows], color=colours), fmt=" %.2f")
        axes.set(title=link, xlabel="seconds a step", xlim=(0, 1.25 * slowest))
    sizes = [row["MB per step"] for row in table.rows]
    bytes_panel.bar_label(bytes_panel.barh(names, sizes, color=colours), fmt=" %.3g")
    bytes_panel.set(title="On the link", xlabel="MB per step", xlim=(0, 1.25 * max(sizes)))
    bytes_panel.invert_yaxis()
    return figure


def main() -> None:
    parser = command_line("benchmarks.links", __doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    network.enter_namespace("benchmarks.links")
    run = Run("links", parser, args)
    measured, _ = on_two_ranks(partial(_measure, rounds=max(2, args.rounds)))
    table = run.add("links", tables(measured))["steps"]
    run.save_plot(_plot(table), "links", f"{table.title}. {run.hardware}")


if __name__ == "__main__":
    main()
