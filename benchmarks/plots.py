"""Plots of the layer and step tables."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import run as output
from .steps import SPARSITIES
from .table import Table
from .timing import Timing


def _layers(table: Table) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    axes, sizes = figure.subplots(), [row["size"] for row in table.rows]
    peers = [name for name, cell in table.rows[0].items() if isinstance(cell, Timing) and name != "dense"]
    for name in sorted(peers, key=lambda name: (not name.startswith("ours"), peers.index(name))):
        speed_ups = [row["dense"].over(row[name]) for row in table.rows]
        axes.plot(sizes, speed_ups, "o-" if name.startswith("ours") else "s--", label=name)
    axes.axhline(1, color="gray", linewidth=1, label="dense")
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [str(size) for size in sizes])
    axes.set(title=table.title, xlabel="inputs and outputs", ylabel="speed-up over dense", ylim=0)
    axes.legend()
    return figure


def _against_sparsity(axes: Axes, tables: list[Table], column: str, label: str) -> None:
    for table in tables:
        dense, prune, *ours = (row[column] for row in table.rows)
        (line,) = axes.plot([value / dense for value in ours], "o-", label=table.title.partition(", ")[2])
        axes.axhline(prune / dense, color=line.get_color(), linestyle=":", linewidth=1)
    axes.plot([], ":", color="gray", label="torch.nn.utils.prune")
    axes.axhline(1, color="gray", linewidth=1, label="dense")
    axes.set_xticks(range(len(SPARSITIES)), [f"{sparsity:.0%}" for sparsity in SPARSITIES])
    axes.set(xlabel="sparsity", title=label, ylim=0)


def _steps(tables: list[Table]) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    speed, memory = figure.subplots(1, 2)
    tables = [table for table in tables if "peer" in table.rows[0]]
    _against_sparsity(speed, tables, "speed-up", "Training step: speed-up over dense")
    _against_sparsity(memory, tables, "peak memory, MB", "Peak memory, as a share of dense")
    memory.legend(loc="lower left", ncols=2, fontsize="small")
    return figure


def draw(tables: dict[str, list[Table]], hardware: str, folder: Path) -> None:
    for name, plot in {"layers": lambda found: _layers(found[0]), "steps": _steps}.items():
        if name in tables:
            output.save(plot(tables[name]), folder / f"{name}.png", hardware, dpi=110)
