"""Yoon and Oh's comparison on Fashion-MNIST (Xiao, Rasul and Vollgraf): dense, exact top-k, ours, random-k.

Two CPU ranks train the same perceptron with each. The data is Debian's package dataset-fashion-mnist.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sparsetensor.distributed import PackedState, TopKState, packed_allreduce_hook, topk_hook
from tests.processes import run_ranks

from . import run as output
from .datasets import FASHION_MNIST, fashion_mnist
from .table import Table
from .timing import hardware, take_half_the_cores

METHODS = {"dense": None, "exact top-k": "exact", "ours": "threshold", "random-k": "random"}
PARTS = ["forward and backward", "selection", "exchange", "optimizer"]
DENSITY, ROWS, CHECKS = 0.001, 128, 12


def _train(
    method: str | None, seed: int, epochs: int, data: list[tuple[torch.Tensor, ...]]
) -> dict[str, Any]:
    (images, labels), (test_images, test_labels) = data
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    ddp, seconds = DistributedDataParallel(model), Counter[str]()
    state: Any = PackedState() if method is None else TopKState(DENSITY, method=method)  # type: ignore[arg-type]

    def timed_selection(*args: Any) -> Any:
        started = time.perf_counter()
        chosen = TopKState._select(state, *args)
        seconds["selection"] += time.perf_counter() - started
        return chosen

    def timed(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """It waits for the exchange, so that the parts do not overlap."""
        started = time.perf_counter()
        future = (packed_allreduce_hook if method is None else topk_hook)(state, bucket)
        future.wait()
        seconds["exchange"] += time.perf_counter() - started
        return future

    state._select = timed_selection
    ddp.register_comm_hook(state, timed)
    order = torch.cat([torch.randperm(len(images)) for _ in range(epochs)])
    batches = order[: len(order) // (2 * ROWS) * 2 * ROWS].view(-1, 2, ROWS)[:, dist.get_rank()]
    optimizer, curve = torch.optim.SGD(model.parameters(), 0.1), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for stretch in batches.tensor_split(CHECKS):
        for batch in stretch:
            started = time.perf_counter()
            F.cross_entropy(ddp(images[batch]), labels[batch]).backward()
            reduced = time.perf_counter()
            optimizer.step()
            optimizer.zero_grad()
            seconds.update({PARTS[0]: reduced - started, "optimizer": time.perf_counter() - reduced})
            schedule.step()
        with torch.no_grad():
            curve.append(100 * (model(test_images).argmax(1) == test_labels).float().mean().item())
    seconds[PARTS[0]] -= seconds["exchange"]
    seconds["exchange"] -= seconds["selection"]
    return {"curve": curve, "sent": state.bytes_sent / state.bytes_dense} | {
        part: 1e3 * seconds[part] / len(batches) for part in PARTS
    }


def _measure(rank: int, args: argparse.Namespace) -> None:
    take_half_the_cores()
    data = [fashion_mnist(args.data, part) for part in ("train", "t10k")]
    _train("threshold", 0, 1, [(images[:4096], labels[:4096]) for images, labels in data])  # Compiles.
    runs = [
        {name: _train(how, seed, args.epochs, data) for name, how in METHODS.items()}
        for seed in range(args.seeds)
    ]
    if rank == 0:
        (args.out / "topk_accuracy.json").write_text(json.dumps(runs))


def _report(runs: list[dict[str, Any]], epochs: int) -> tuple[Table, Figure]:
    table = Table(f"Fashion-MNIST, density {DENSITY}, mean of {len(runs)} seeds")
    figure = Figure((10, 3.8), layout="constrained")
    curves, times = figure.subplots(1, 2)
    for name, style in zip(METHODS, ("k-", "C1s-", "C0.--", "C2-")):
        ends = [run[name]["curve"][-1] for run in runs]
        parts = {part: statistics.mean(run[name][part] for run in runs) for part in PARTS}
        accuracy = f"{statistics.mean(ends):.2f} ({min(ends):.2f} to {max(ends):.2f})"
        table.rows.append({"method": name, "accuracy, %": accuracy, "sent": runs[0][name]["sent"], **parts})
        curve = [statistics.mean(points) for points in zip(*(run[name]["curve"] for run in runs))]
        curves.plot([epochs * (check + 1) / CHECKS for check in range(CHECKS)], curve, style, label=name)
    curves.set(title=table.title, xlabel="epochs", ylabel="test accuracy, %")
    curves.legend()
    left = [0.0] * len(METHODS)
    for part, colour in zip(PARTS, ("lightgray", "C3", "C4", "gray")):
        times.barh(
            list(METHODS), widths := [row[part] for row in table.rows], left=left, color=colour, label=part
        )
        left = [start + width for start, width in zip(left, widths)]
    times.set(title="A step, on an unlimited loopback link", xlabel="ms", xlim=(0, 2.2 * max(left)))
    times.invert_yaxis()
    times.legend(loc="lower right")
    return table, figure


def main() -> None:
    parser = output.command("benchmarks.topk_accuracy", __doc__)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="its folder")
    parser.add_argument("--epochs", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=2, help="default: %(default)s")
    args = parser.parse_args()
    fashion_mnist(args.data, "t10k")  # Says so here, if the data is missing.
    if min(args.epochs, args.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")
    run_ranks(_measure, args)
    table, figure = _report(json.loads((args.out / "topk_accuracy.json").read_text()), args.epochs)
    print(hardware(), table.markdown(), "Times are ms a step.", sep="\n\n")
    output.save(figure, args.out / "topk_accuracy.png", hardware())


if __name__ == "__main__":
    main()
