"""The table and the chart of `sparsetensor plan`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..base import text
from ..files.atomic import replacing
from ..planning.costs import Plan
from ..planning.jobs import Layout

_PARTS = ("compute", "p2p", "bubble", "collectives")


def _grid(layout: Layout) -> str:
    return f"{layout.stages} x {layout.replicas}"


def _cells(plan: Plan) -> dict[str, str]:
    return {
        "stages x replicas": _grid(plan.layout),
        "tensor parallel": str(plan.layout.shards),
        "FSDP2": "yes" if plan.layout.fsdp else "no",
        "microbatches": str(plan.microbatches),
        "state per GPU": text.size(round(plan.state)),
        "memory per GPU": text.size(round(plan.memory)),
        "TFLOP/s per GPU": f"{plan.flops_per_gpu / 1e12:.3g}",
        **{part: f"{getattr(plan, part):.3f} s" for part in (*_PARTS, "step")},
    }


def table(columns: Sequence[tuple[str, Plan]]) -> str:
    """Lay plans out side by side, each under its heading."""
    cells = [_cells(plan) for _, plan in columns]
    *rows, step = ([name, *(column[name] for column in cells)] for name in cells[0])
    return text.table(["", *(heading for heading, _ in columns)], rows, step)


def draw(plans: Mapping[str, Plan], too_large: list[str], title: str, path: Path) -> None:
    """Write a chart with one bar for each plan, divided into the parts of its step."""
    kind = path.suffix.lower()[1:]
    if kind not in ("png", "svg", "pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, but is {str(path)!r}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    figure = Figure((8, 2.8), layout="constrained")
    axes = figure.subplots()
    left = [0.0] * len(plans)
    names = [
        f"{name}\n{_grid(plan.layout)}"
        + f" x {plan.layout.shards}" * (plan.layout.shards > 1)
        + ", FSDP2" * plan.layout.fsdp
        + "\ndoes not fit" * (name in too_large)
        for name, plan in plans.items()
    ]
    for part, colour in zip(_PARTS, ("lightgray", "C0", "C1", "C3")):
        widths = [getattr(plan, part) for plan in plans.values()]
        bars = axes.barh(names, widths, left=left, color=colour, label=part)
        left = [start + width for start, width in zip(left, widths)]
    axes.bar_label(bars, [f" {seconds:.3g} s" for seconds in left])
    axes.set(title=title, xlabel="predicted seconds per step", ylabel="stages x replicas x shards")
    axes.set_xlim(0, 1.15 * max(left))
    axes.invert_yaxis()
    figure.legend(loc="outside right center")
    with replacing(path) as draft:
        figure.savefig(draft, format=kind, dpi=100)
