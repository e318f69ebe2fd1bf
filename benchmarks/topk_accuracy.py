"""Yoon and Oh's comparison on Fashion-MNIST (Xiao, Rasul and Vollgraf): dense, exact top-k, ours, random-k.

Two CPU ranks train the same perceptron with each. The data is Debian's package dataset-fashion-mnist.
"""

import json
import statistics
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sparsetensor.distributed import PackedState, TopKState, packed_allreduce_hook, topk_hook

from .datasets import FASHION_MNIST, LabelledImages, fashion_mnist
from .run import Run, command_line
from .table import Table, formatted
from .timing import take_half_the_cores
from .two_ranks import on_two_ranks

# `TopKState`'s method, or None to send everything.
Method = Literal["exact", "threshold", "random"] | None
METHODS: dict[str, Method] = {
    "dense": None,
    "exact top-k": "exact",
    "ours": "threshold",
    "random-k": "random",
}
PARTS = PASSES, SELECTION, EXCHANGE, OPTIMIZER = "forward and backward", "selection", "exchange", "optimizer"
DENSITY, IMAGES_A_RANK, EVALUATIONS = 0.001, 128, 12


class Outcome(NamedTuple):
    """What one training run gave."""

    # The test accuracy in percent, at each evaluation.
    accuracies: list[float]
    # The bytes sent, as a share of dense DDP's.
    sent: float
    # The mean time of each of a step's `PARTS`.
    milliseconds: dict[str, float]


def _train(
    method: Method, training: LabelledImages, test: LabelledImages, *, seed: int, epochs: int
) -> Outcome:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    ddp, seconds = DistributedDataParallel(model), Counter[str]()
    state = PackedState() if method is None else TopKState(DENSITY, method=method)

    def timed_selection(*args: object) -> object:
        started = time.perf_counter()
        chosen = TopKState._select(state, *args)
        seconds[SELECTION] += time.perf_counter() - started
        return chosen

    def timed_hook(
        state: PackedState | TopKState, bucket: dist.GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        """Run the hook and wait for its exchange, so that the parts of a step do not overlap."""
        started = time.perf_counter()
        future = (packed_allreduce_hook if method is None else topk_hook)(state, bucket)
        future.wait()
        seconds[EXCHANGE] += time.perf_counter() - started
        return future

    state._select = timed_selection
    ddp.register_comm_hook(state, timed_hook)
    order = torch.cat([torch.randperm(len(training.images)) for _ in range(epochs)])
    whole_steps = order[: len(order) - len(order) % (2 * IMAGES_A_RANK)]
    batches = whole_steps.view(-1, 2, IMAGES_A_RANK)[:, dist.get_rank()]
    optimizer, accuracies = torch.optim.SGD(model.parameters(), 0.1), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for stretch in batches.tensor_split(EVALUATIONS):
        for batch in stretch:
            started = time.perf_counter()
            F.cross_entropy(ddp(training.images[batch]), training.labels[batch]).backward()
            reduced = time.perf_counter()
            optimizer.step()
            optimizer.zero_grad()
            seconds.update({PASSES: reduced - started, OPTIMIZER: time.perf_counter() - reduced})
            schedule.step()
        with torch.no_grad():
            accuracies.append(test.accuracy(model))
    # The passes' time included the hook's, and the hook's the selection's.
    seconds[PASSES] -= seconds[EXCHANGE]
    seconds[EXCHANGE] -= seconds[SELECTION]
    milliseconds = {part: 1e3 * seconds[part] / len(batches) for part in PARTS}
    return Outcome(accuracies, state.bytes_sent / state.bytes_dense, milliseconds)


def _measure(rank: int, data: Path, seeds: int, epochs: int) -> dict[str, list[Outcome]]:
    """Return each method's outcome under every seed."""
    take_half_the_cores()
    training, test = fashion_mnist(data, "train"), fashion_mnist(data, "t10k")
    few = [LabelledImages(images[:4096], labels[:4096]) for images, labels in (training, test)]
    _train("threshold", *few, seed=0, epochs=1)  # Compiles.
    outcomes: dict[str, list[Outcome]] = {name: [] for name in METHODS}
    for seed in range(seeds):
        for name, method in METHODS.items():
            outcomes[name].append(_train(method, training, test, seed=seed, epochs=epochs))
    return outcomes


def _mean_milliseconds(seeds: list[Outcome], part: str) -> float:
    return statistics.mean(outcome.milliseconds[part] for outcome in seeds)


def _table(outcomes: dict[str, list[Outcome]]) -> Table:
    table = Table("methods", f"Fashion-MNIST, density {DENSITY}, mean of {len(outcomes['dense'])} seeds")
    for name, seeds in outcomes.items():
        ends, mean = [outcome.accuracies[-1] for outcome in seeds], partial(_mean_milliseconds, seeds)
        table.rows.append(
            {
                "Method": name,
                "Test accuracy": formatted(
                    "{:.2f}% ({:.2f} to {:.2f})", statistics.mean(ends), min(ends), max(ends)
                ),
                "Bytes sent": formatted("{:.3g}", seeds[0].sent),
                "Selection": formatted("{:.1f} ms", mean(SELECTION)) if METHODS[name] else "",
                "Exchange": formatted("{:.1f} ms", mean(EXCHANGE)),
                "The rest of a step": formatted("{:.1f} ms", mean(PASSES) + mean(OPTIMIZER)),
            }
        )
    return table


def _plot(outcomes: dict[str, list[Outcome]], epochs: int, title: str) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    curves, times = figure.subplots(1, 2)
    evaluated_at = [epochs * (index + 1) / EVALUATIONS for index in range(EVALUATIONS)]
    for (name, seeds), style in zip(outcomes.items(), ("k-", "C1s-", "C0.--", "C2-")):
        curve = [statistics.mean(points) for points in zip(*(outcome.accuracies for outcome in seeds))]
        curves.plot(evaluated_at, curve, style, label=name)
    curves.set(title=title, xlabel="epochs", ylabel="test accuracy, %")
    curves.legend()
    left = [0.0] * len(outcomes)
    for part, colour in zip(PARTS, ("lightgray", "C3", "C4", "gray")):
        widths = [_mean_milliseconds(seeds, part) for seeds in outcomes.values()]
        times.barh(list(outcomes), widths, left=left, color=colour, label=part)
        left = [start + width for start, width in zip(left, widths)]
    times.set(title="A step, on an unlimited loopback link", xlabel="ms", xlim=(0, 2.2 * max(left)))
    times.invert_yaxis()
    times.legend(loc="lower right")
    return figure


def main() -> None:
    parser = command_line("benchmarks.topk_accuracy", __doc__)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="the data set's folder")
    parser.add_argument("--epochs", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=2, help="default: %(default)s")
    args = parser.parse_args()
    fashion_mnist(args.data, "t10k")  # Says so here, if the data is missing.
    if min(args.epochs, args.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")
    run = Run("topk_accuracy", parser, args)
    outcomes, _ = on_two_ranks(partial(_measure, data=args.data, seeds=args.seeds, epochs=args.epochs))
    table = _table(outcomes)
    run.add("topk_accuracy", [table])
    curves = {name: [outcome._asdict() for outcome in seeds] for name, seeds in outcomes.items()}
    (args.out / "topk_accuracy_curves.json").write_text(json.dumps(curves))
    run.save_plot(_plot(outcomes, args.epochs, table.title), "topk_accuracy", run.hardware)


if __name__ == "__main__":
    main()
