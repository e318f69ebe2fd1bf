"""A 784-300-100-10 perceptron on Fashion-MNIST, under each way of finding a mask."""

import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

from ..datasets import FASHION_MNIST, fashion_mnist
from ..run import Run, command_line
from ..table import Row, Table, formatted
from .training import COLOURS, Method, Outcome, Task, compile_kernels, ticket_steps, train, write_curves

BATCH, SPARSITIES = 128, (0.9, 0.98)
METHODS = (Method.EARLY_BIRD, Method.RANDOM, Method.GRADUAL, Method.RIGL, Method.SET)
CASES = [(Method.DENSE, 0.0), *((method, sparsity) for sparsity in SPARSITIES for method in METHODS)]


def task_on(folder: Path, steps: int) -> Task:
    """Return the task of classifying the images in the folder."""
    training, test = fashion_mnist(folder, "train"), fashion_mnist(folder, "t10k")

    def loss(model: nn.Module, generator: torch.Generator) -> torch.Tensor:
        batch = torch.randint(len(training.images), (BATCH,), generator=generator)
        return F.cross_entropy(model(training.images[batch]), training.labels[batch])

    return Task(
        build_model=lambda: nn.Sequential(
            nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)
        ),
        loss=loss,
        score=test.accuracy,
        steps=steps,
        learning_rate=3e-3,
        budget="erk",
    )


def tables(cases: list[list[Outcome]]) -> tuple[Table, Table]:
    """Return the tables of accuracy and of time, from each case's outcome under every seed."""
    accuracy: dict[str, Row] = {}
    times = Table("times", "Time of training")
    for seeds in cases:
        first, scores = seeds[0], [outcome.final.score for outcome in seeds]
        name = "dense, unpruned" if first.method is Method.DENSE else first.method.value
        cell = formatted("{:.2f} ({:.2f} to {:.2f})", statistics.mean(scores), min(scores), max(scores))
        accuracy.setdefault(name, {"Method": name})[f"{first.sparsity or SPARSITIES[0]:.0%} sparse"] = cell
        seconds = statistics.mean(outcome.final.seconds for outcome in seeds)
        times.rows.append({"Run": first.label, "Seconds": seconds, "Ticket at step": ticket_steps(seeds)})
    return Table("accuracy", f"Test accuracy, mean of {len(cases[0])} seeds", list(accuracy.values())), times


def _plot(cases: list[list[Outcome]]) -> Figure:
    figure = Figure((10, 6), layout="constrained")
    panels = figure.subplots(2, 2, sharey=True, sharex="col")
    for (by_steps, by_seconds), shown in zip(panels, SPARSITIES):
        for (method, sparsity), seeds in zip(CASES, cases):
            if sparsity in (0, shown):
                steps, seconds, scores = torch.tensor([outcome.curve for outcome in seeds]).mean(0).T
                by_steps.plot(steps, scores, COLOURS[method], label=method.value)
                by_seconds.plot(seconds, scores, COLOURS[method], label=method.value)
        by_steps.set(ylabel=f"test accuracy at {shown:.0%} sparsity", ylim=(80, 91))
    panels[1, 0].set(xlabel="steps")
    panels[1, 1].set(xlabel="seconds of training")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    return figure


def main() -> None:
    parser = command_line("benchmarks.masks.images", __doc__)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="the data set's folder")
    parser.add_argument("--steps", type=int, default=4000, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 5 or args.seeds < 1:
        parser.error("this needs 5 steps and a seed")
    run = Run("masks_images", parser, args)
    task = task_on(args.data, args.steps)
    compile_kernels(task)
    cases = [[train(task, *case, seed=seed) for seed in range(args.seeds)] for case in CASES]
    run.add("masks.images", tables(cases))
    write_curves(args.out / "masks_images_curves.json", (outcome for seeds in cases for outcome in seeds))
    run.save_plot(_plot(cases), "masks_images", f"Fashion-MNIST, mean of {args.seeds} seeds. {run.hardware}")


if __name__ == "__main__":
    main()
