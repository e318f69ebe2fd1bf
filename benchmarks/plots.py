"""Plots of the layer and step tables. Each takes its section's tables by name."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .steps import PACKED, VARIANTS
from .table import Table
from .timing import Timing


def layers(tables: dict[str, Table]) -> Figure:
    """Plot each implementation's speed-up over dense against the layer's size."""
    table, figure = tables["sizes"], Figure((7, 4), layout="constrained")
    axes, sizes = figure.subplots(), [row["Size"] for row in table.rows]
    names = [name for name, cell in table.rows[0].items() if isinstance(cell, Timing) and name != "Dense"]
    for name in sorted(names, key=lambda name: not name.startswith("Ours")):
        speed_ups = [row["Dense"].over(row[name]) for row in table.rows]
        axes.plot(
            sizes, speed_ups, "o-" if name.startswith("Ours") else "s--", label=name.replace("Ours", "ours")
        )
    axes.axhline(1, color="gray", linewidth=1, label="dense")
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [str(size) for size in sizes])
    axes.set(title=table.title, xlabel="inputs and outputs", ylabel="speed-up over dense", ylim=0)
    axes.legend()
    return figure


def _against_sparsity(axes: Axes, over_dense: dict[str, dict[str, float]], title: str) -> None:
    """Draw a line for each model, from its figure over the dense one for each variant."""
    for model, figures in over_dense.items():
        (line,) = axes.plot([figures[sparsity] for sparsity in PACKED], "o-", label=model)
        axes.axhline(figures["`prune`"], color=line.get_color(), linestyle=":", linewidth=1)
    axes.plot([], ":", color="gray", label="torch.nn.utils.prune")
    axes.axhline(1, color="gray", linewidth=1, label="dense")
    axes.set_xticks(range(len(PACKED)), list(PACKED))
    axes.set(xlabel="sparsity", title=title, ylim=0)


def steps(tables: dict[str, Table]) -> Figure:
    """Plot a training step's speed-up and peak memory against sparsity."""
    figure = Figure((10, 4), layout="constrained")
    speed, memory = figure.subplots(1, 2)
    speed_ups = {
        row["Model"]: {v: row["Dense"].over(row[v]) for v in VARIANTS} for row in tables["times"].rows
    }
    shares = {row["Peak MB"]: {v: row[v] / row["Dense"] for v in VARIANTS} for row in tables["peaks"].rows}
    _against_sparsity(speed, speed_ups, "Training step: speed-up over dense")
    _against_sparsity(memory, shares, "Peak memory, as a share of dense")
    memory.legend(loc="lower left", ncols=2, fontsize="small")
    return figure
