"""DDP steps of GPT-29M on two CPU ranks, over a loopback link whose rate is limited."""

import copy
import json
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import sparsetensor as st
from examples.byte_gpt import GPT
from tests.processes import run_ranks

from . import network
from . import run as output
from .network import LINKS
from .table import Table
from .timing import Timing, hardware, take_half_the_cores
from .workloads import prepared

PEERS = ["dense DDP", "fp16 hook", "PowerSGD, rank 4", "top-k, unpruned", "ours, 90%", "ours, 90%, bf16 wire"]


def _wrapped(peer: str, start: torch.nn.Module) -> DistributedDataParallel:
    torch.manual_seed(0)
    model = prepared(copy.deepcopy(start), "ours" if peer.startswith("ours") else "dense", 0.9)
    # PowerSGD starts collectives from callbacks, which on gloo is safe only with a single bucket.
    ddp = DistributedDataParallel(model, bucket_cap_mb=1000 if peer.startswith("PowerSGD") else None)
    if peer == "fp16 hook":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif peer.startswith("PowerSGD"):
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif peer.startswith("top-k"):
        st.distributed.register_comm_hook(ddp, st.distributed.TopKState(density=0.001))
    elif peer.startswith("ours"):
        wire_dtype = torch.bfloat16 if "bf16" in peer else None
        st.distributed.register_comm_hook(ddp, st.distributed.PackedState(wire_dtype=wire_dtype))
    return ddp


def _measure(rank: int, rounds: int, results: Path) -> None:
    take_half_the_cores()
    start = GPT()
    models = {peer: _wrapped(peer, start) for peer in PEERS}
    optimizers = {peer: torch.optim.AdamW(ddp.parameters(), 1e-4, fused=True) for peer, ddp in models.items()}
    text = torch.randint(256, (4, 129), generator=torch.Generator().manual_seed(rank))

    def step(peer: str) -> None:
        optimizers[peer].zero_grad()
        models[peer](text).backward()
        optimizers[peer].step()

    for peer in PEERS * 3:  # Kernels compile, buckets regroup, and PowerSGD starts.
        step(peer)
    samples = {}
    for link, rate in LINKS.items():
        network.limit(rate)
        samples[link] = [
            {peer: network.measured(partial(step, peer)) for peer in PEERS} for _ in range(rounds)
        ]
    if rank == 0:
        results.write_text(json.dumps(samples))


def _table(samples: dict[str, list[dict[str, list[float]]]]) -> Table:
    table = Table("GPT-29M, two ranks, 4 x 128 tokens each")
    for peer in PEERS:
        row: dict[str, object] = {"peer": peer, "MB a step": samples["unlimited"][-1][peer][1] / 1e6}
        for link, rounds in samples.items():
            ours, dense = (Timing([one[name][0] for one in rounds]) for name in (peer, "dense DDP"))
            row |= {link: ours, f"speed-up at {link}": dense.over(ours)}
        table.rows.append(row)
    return table


def _plot(table: Table) -> Figure:
    figure = Figure((11, 3.4), layout="constrained")
    panels = figure.subplots(1, len(LINKS) + 1, sharey=True)
    colours = ["C0" if peer.startswith(("ours", "top-k")) else "gray" for peer in PEERS]
    slowest = max(row[link].median for row in table.rows for link in LINKS)
    for axes, link in zip(panels, LINKS):
        axes.bar_label(axes.barh(PEERS, [row[link].median for row in table.rows], color=colours), fmt=" %.2f")
        axes.set(title=link, xlabel="seconds a step", xlim=(0, 1.25 * slowest))
    sizes = [row["MB a step"] for row in table.rows]
    panels[-1].bar_label(panels[-1].barh(PEERS, sizes, color=colours), fmt=" %.3g")
    panels[-1].set(title="On the link", xlabel="MB a step", xlim=(0, 1.25 * max(sizes)))
    panels[0].invert_yaxis()
    return figure


def main() -> None:
    parser = output.command("benchmarks.links", __doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    network.enter("benchmarks.links")
    run_ranks(_measure, max(2, args.rounds), args.out / "links.json")
    table = _table(json.loads((args.out / "links.json").read_text()))
    print(hardware(), table.markdown(), sep="\n\n")
    output.save(_plot(table), args.out / "links.png", f"{table.title}. {hardware()}")


if __name__ == "__main__":
    main()
