"""A Llama at 80% and 90% sparsity, beside the dense one and narrower dense ones of equal state and traffic.

Every model gets the same steps and batches, and its own search for a learning rate. The losses come from one
process. Then two DDP ranks repeat the first seed of each model over a 1 Gbit/s link, for the time.
"""

import statistics
from functools import partial
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

from .. import network
from ..run import Run, command_line
from ..table import Table, formatted
from ..two_ranks import on_two_ranks
from .training import FULL_WIDTH, Corpus, Outcome, Recipe, Runs, add_arguments, loss_cell, shapes_only, train

MODULE = "benchmarks.pretraining.smaller_dense"


class Point(NamedTuple):
    """A tuned model, with its loss for each seed and the costs of its run on two ranks."""

    recipe: Recipe
    losses: list[float]
    costs: Outcome

    @property
    def method(self) -> str:
        return "RigL" if self.recipe.starts_sparse else "Gradual" if self.recipe.sparsity else "Dense"


def _width_with(parameters: float) -> int:
    """Return the width, a multiple of 4, whose dense model is nearest to this many parameters."""
    return min(
        range(16, FULL_WIDTH, 4), key=lambda width: abs(shapes_only(width).num_parameters() - parameters)
    )


def tuned_models(runs: Runs) -> dict[Recipe, str]:
    """Return each model's recipe, and for a narrow model, what it has in common with a sparse one."""
    dense = runs.tuned(Recipe())
    models, widths = {dense: ""}, dict[int, list[str]]()
    for sparsity in (0.8, 0.9):
        gradual = runs.tuned(dense._replace(sparsity=sparsity, power=0.5))
        models |= {gradual: "", runs.tuned(gradual._replace(starts_sparse=True)): ""}
        # Under AdamW, a dense parameter has 16 bytes of state, and sends 4 bytes in each step.
        outcome = runs.outcome(gradual)
        sizes = {"state": outcome.state_bytes / 16, "traffic": outcome.sent_bytes / 4 / runs.steps}
        for cost, parameters in sizes.items():
            widths.setdefault(_width_with(parameters), []).append(f"{cost} at {sparsity:.0%}")
    for width in sorted(widths, reverse=True):
        narrow = runs.tuned(dense._replace(width=width, rate=2 * dense.rate))
        models[narrow] = f", for `Gradual`'s {' and '.join(widths[width])}"
    return models


def _over_the_link(recipes: list[Recipe], corpus: Corpus, steps: int, rank: int) -> list[Outcome]:
    torch.set_num_threads(1)
    for recipe in recipes:
        train(recipe, corpus, steps=12)  # This compiles and loads the kernels.
    network.limit(1.0)
    return [train(recipe, corpus, steps) for recipe in recipes]


def plot(points: list[Point]) -> Figure:
    figure = Figure((11, 3.8), layout="constrained")
    costs = {
        "state at the end (MB)": lambda costs: costs.state_bytes / 1e6,
        "sent by a rank in the whole run (MB)": lambda costs: costs.sent_bytes / 1e6,
        "time at 1 Gbit/s (s)": lambda costs: costs.seconds,
    }
    for axes, (label, cost) in zip(figure.subplots(1, 3, sharey=True), costs.items()):
        for method, style in {"Dense": "o-", "Gradual": "s", "RigL": "^"}.items():
            own = sorted((p for p in points if p.method == method), key=lambda p: p.recipe.width)
            places = [(cost(p.costs), statistics.mean(p.losses)) for p in own]
            spreads = [(max(p.losses) - min(p.losses)) / 2 for p in own]
            axes.errorbar(*zip(*places), spreads, fmt=style, capsize=2, label=method)
            for point, place in zip(own, places):
                name = f"{point.recipe.sparsity:.0%}" if point.recipe.sparsity else str(point.recipe.width)
                axes.annotate(name, place, (5, 3), textcoords="offset points", fontsize="small")
        axes.margins(x=0.1)
        axes.set(xlabel=label, xlim=0)
    figure.axes[0].set_ylabel("validation loss (nats per token)")
    figure.axes[0].legend()
    return figure


def main() -> None:
    parser = command_line(MODULE, __doc__)
    add_arguments(parser)
    args = parser.parse_args()
    network.enter_namespace(MODULE)
    run, runs = Run("pretraining_smaller_dense", parser, args), Runs(args)
    models = tuned_models(runs)
    losses = [runs.losses(recipe) for recipe in models]
    costs, _ = on_two_ranks(partial(_over_the_link, list(models), runs.corpus, runs.steps))
    points = list(map(Point, models, losses, costs))
    table = Table("models", "Sparse models beside smaller dense ones")
    for point in points:
        sparsity, width = point.recipe.sparsity, point.recipe.width
        name = f"`{point.method}` at {sparsity:.0%}" if sparsity else f"Dense, width {width}"
        table.rows.append(
            {
                "Model": name + models[point.recipe],
                "Learning rate": formatted("{:g}", point.recipe.rate),
                "Validation loss": loss_cell(point.losses),
                "State at the end (MB)": point.costs.state_bytes / 1e6,
                "Sent in the run (MB)": point.costs.sent_bytes / 1e6,
                "Seconds at 1 Gbit/s": point.costs.seconds,
            }
        )
    run.add(f"pretraining.smaller_dense.{runs.text_name}", [table])
    caption = f"Dense models are labelled by their width. Bars span three seeds. {run.hardware}"
    run.save_plot(plot(points), f"smaller_dense_{runs.text_name}", caption)


if __name__ == "__main__":
    main()
