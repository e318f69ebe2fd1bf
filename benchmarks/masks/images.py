"""A 784-300-100-10 perceptron on Fashion-MNIST, under each way of finding a mask."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

from .. import run as output
from ..datasets import FASHION_MNIST, fashion_mnist
from ..table import Table
from ..timing import hardware
from .training import STYLES, Task, label, train

ROWS, SPARSITIES = 128, (0.9, 0.98)
RUNS = [("dense", 0.0), *((method, s) for s in SPARSITIES for method in list(STYLES)[1:])]


def task_on(folder: Path, steps: int) -> Task:
    (images, labels), (test_images, test_labels) = (fashion_mnist(folder, part) for part in ("train", "t10k"))

    def loss(model: nn.Module, generator: torch.Generator) -> torch.Tensor:
        batch = torch.randint(len(images), (ROWS,), generator=generator)
        return F.cross_entropy(model(images[batch]), labels[batch])

    return Task(
        lambda: nn.Sequential(
            nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)
        ),
        loss,
        lambda model: 100 * (model(test_images).argmax(1) == test_labels).float().mean().item(),
        steps,
        learning_rate=3e-3,
        budget="erk",
    )


def _report(runs: list[list[dict[str, Any]]]) -> tuple[Table, Figure]:
    table, figure = (
        Table(f"Test accuracy, mean of {len(runs[0])} seeds"),
        Figure((10, 6), layout="constrained"),
    )
    panels = figure.subplots(2, 2, sharey=True, sharex="col")
    for (method, sparsity), seeds in zip(RUNS, runs):
        curves = torch.tensor([seed["curve"] for seed in seeds])
        (steps, seconds, scores), ends = curves.mean(0).T, curves[:, -1, 2]
        row = {
            "run": label(method, sparsity),
            "accuracy, %": f"{scores[-1]:.2f} ({ends.min():.2f} to {ends.max():.2f})",
        }
        found = ", ".join(str(seed["found"] or "never") for seed in seeds) if method == "Early-Bird" else ""
        table.rows.append(row | {"seconds": seconds[-1].item(), "ticket at step": found})
        for pair, shown in zip(panels, SPARSITIES):
            for axes, x in zip(pair, (steps, seconds)) if sparsity in (0, shown) else ():
                axes.plot(x, scores, STYLES[method], label=method)
            pair[0].set(ylabel=f"test accuracy at {shown:.0%} sparsity", ylim=(80, 91))
    panels[1, 0].set(xlabel="steps")
    panels[1, 1].set(xlabel="seconds of training")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    return table, figure


def main() -> None:
    parser = output.command("benchmarks.masks.images", __doc__)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="its folder")
    parser.add_argument("--steps", type=int, default=4000, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 5 or args.seeds < 1:
        parser.error("this needs 5 steps and a seed")
    task = task_on(args.data, args.steps)
    train(task._replace(steps=5), "gradual", 0.9, 0)  # Compiles.
    runs = [[train(task, method, sparsity, seed) for seed in range(args.seeds)] for method, sparsity in RUNS]
    (args.out / "masks_images.json").write_text(json.dumps(runs))
    table, figure = _report(runs)
    print(hardware(), table.markdown(), sep="\n\n")
    output.save(
        figure, args.out / "masks_images.png", f"Fashion-MNIST, mean of {args.seeds} seeds. {hardware()}"
    )


if __name__ == "__main__":
    main()
