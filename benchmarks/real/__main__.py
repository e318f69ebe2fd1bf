"""Measure published models: training steps, inference, generation, torch.compile, and their layers."""

import torch
from matplotlib.figure import Figure

from ..run import Run, command_line
from ..table import Table
from . import compiled, inference, linear_layers, training

SECTIONS = {
    "layers": linear_layers.measure,
    "training": training.measure,
    "encoders": inference.measure_encoders,
    "generation": inference.measure_generation,
    "compiled": compiled.measure,
    "bfloat16": training.measure_bfloat16,
}
_PLOTTED = ["50%", "80%", "90%", "90%, embedding too"]


def plot(tables: dict[str, Table]) -> Figure:
    """Plot a training step's speed-up and its state, with a group of bars for each model."""
    figure = Figure((10, 3.8), layout="constrained")
    speed, state = figure.subplots(1, 2)
    speeds, sizes = tables["speeds"].rows, tables["state"].rows
    for number, column in enumerate(_PLOTTED):
        places = [model + (number - 1.5) / 5 for model in range(len(speeds))]
        speed.bar(
            places, [row[column].values[0] for row in speeds], 0.2, label=column.replace("%", "% sparse")
        )
        state.bar(places, [row[column].values[0] / row["Dense"].values[0] for row in sizes], 0.2)
    for axes, title in [(speed, "Speed of a training step"), (state, "Training state")]:
        axes.axhline(1, color="gray", linewidth=1, label="dense" if axes is speed else None)
        axes.set_xticks(range(len(speeds)), [row["Model"].replace("2-", "2\n") for row in speeds])
        axes.set(title=title, ylabel="relative to dense")
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    return figure


def main() -> None:
    parser = command_line("benchmarks.real", __doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="these sections")
    args = parser.parse_args()
    run = Run("real", parser, args)
    for name in args.only:
        torch.manual_seed(0)
        tables = run.add(f"real.{name}", SECTIONS[name](), only=name)
        if name == "training":
            run.save_plot(plot(tables), "real_models", run.hardware)


if __name__ == "__main__":
    main()
