"""The planner's predictions beside Singh and Bhatele's results on Summit, and beyond them. Nothing is run.

Two constants are fitted, to the two published dense figures alone: a V100's sustained TFLOP/s, and its link.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from sparsetensor.planning import costs, search, shapes, stages
from sparsetensor.planning.costs import Plan
from sparsetensor.planning.jobs import Cluster, Job

from .run import Run, command_line
from .table import Row, Table, formatted, ratio


class PublishedRun(NamedTuple):
    """One of the paper's runs, with its TFLOP/s per GPU where they are given, and what else it reports."""

    model: str
    gpus: int
    sparsity: float
    dense_tflops: float | None = None
    sparse_tflops: float | None = None
    remarks: str = ""
    # If this is given, the sparse model takes this share of the dense one's memory, whatever ours would.
    memory_share: float | None = None


class PlanPair(NamedTuple):
    """The plans for one job on one cluster, without and with pruning."""

    dense: Plan
    sparse: Plan


# Six 16 GB V100s a node, on 50 GB/s NVLinks. Sparse compute took 10% longer in the 2.7B run on 384 GPUs.
# The zeros are filled in later.
SUMMIT = Cluster(
    gpus=0,
    gpus_per_node=6,
    memory=16e9,
    flops=0,
    sparse_speed=0.91,
    link=0,
    node_link=50e9,
    host_link=50e9,
    latency=20e-6,
)
# Assumed: GPT-3's batch of a million tokens.
BATCH = 512
PUBLISHED = [
    PublishedRun("1.3B", gpus=192, sparsity=0.8, dense_tflops=26.18, sparse_tflops=30.29),
    PublishedRun(
        "2.7B",
        gpus=384,
        sparsity=0.8,
        dense_tflops=22.39,
        sparse_tflops=27.0,
        remarks="collectives -66%, bubble -6%",
    ),
    PublishedRun("2.7B", gpus=512, sparsity=0.9, remarks="34% faster; communication -40%, memory -74%"),
]
# The last run again, with the memory that it reports.
PUBLISHED.append(PUBLISHED[-1]._replace(memory_share=1 - 0.74))
# The predictions beyond the published runs.
LARGE_MODELS, LARGE_BATCH, GPUS = ("2.7B", "6.7B"), 4096, (192, 384, 768, 1536, 3072, 6144)


def plan(
    model: str,
    gpus: int,
    sparsity: float | None,
    cluster: Cluster,
    batch: int = BATCH,
    least_bytes: float = 0,
) -> Plan:
    """Predict a step of a plain pipeline, on the fewest stages that hold the model and `least_bytes`."""
    gpt = shapes.gpt(*shapes.GPT3_SIZES[model], vocabulary=50257, context=2048, sparsity=sparsity or 0)
    job = Job(gpt if sparsity else gpt.dense(), 2048, batch, 1, checkpoint=True, activation_bytes=2)
    cluster = dataclasses.replace(cluster, gpus=gpus)
    for layout in search.possible_layouts(job, cluster):
        if layout.shards == 1 and not layout.fsdp:
            needed = stages.memory(job, stages.stages_of(job, layout.stages), layout)
            if stages.fits(cluster, max(needed, least_bytes / layout.stages)):
                return costs.predict(job, cluster, layout)
    raise ValueError(f"{model} fits on no grid of {gpus} GPUs")


def _plan_pair(run: PublishedRun, cluster: Cluster, batch: int = BATCH) -> PlanPair:
    dense = plan(run.model, run.gpus, None, cluster, batch)
    reported = (run.memory_share or 0) * dense.memory * dense.layout.stages
    return PlanPair(dense, plan(run.model, run.gpus, run.sparsity, cluster, batch, reported))


def fitted_summit() -> Cluster:
    """Return Summit with the TFLOP/s and the link, from a grid, that come closest to the dense figures."""

    def error(cluster: Cluster) -> float:
        return sum(
            np.log(plan(run.model, run.gpus, None, cluster).flops_per_gpu / 1e12 / run.dense_tflops) ** 2
            for run in PUBLISHED
            if run.dense_tflops
        )

    grid = ((tflops, gigabits) for tflops in range(30, 126) for gigabits in range(2, 101, 2))
    return min((dataclasses.replace(SUMMIT, flops=t * 1e12, link=g * 1e9 / 8) for t, g in grid), key=error)


def _constants(cluster: Cluster) -> Table:
    rows: list[Row] = [
        {"Fitted": "Sustained speed of a GPU", "Value": formatted("{:g} TFLOP/s", cluster.flops / 1e12)},
        {"Fitted": "Link between nodes, a GPU", "Value": formatted("{:g} Gbit/s", cluster.link * 8 / 1e9)},
    ]
    return Table("fitted", "Fitted to the published dense figures", rows)


def _beside_published(cluster: Cluster) -> Table:
    table = Table("beside", "Predicted, beside published. Each pair is dense, then sparse")
    for run in PUBLISHED:
        dense, sparse = _plan_pair(run, cluster)
        before, after = run.dense_tflops, run.sparse_tflops
        speeds = f"{before:g}, {after:g} TFLOP/s: {after / before:.2f}x" if before and after else ""
        memory = sparse.memory * sparse.layout.stages / dense.memory / dense.layout.stages
        table.rows.append(
            {
                "Run": f"{run.model} on {run.gpus}, {run.sparsity:.0%}"
                + ", given that memory" * bool(run.memory_share),
                "Published": "; ".join(filter(None, (speeds, run.remarks))),
                "Predicted TFLOP/s per GPU": formatted(
                    "{}, {}", dense.flops_per_gpu / 1e12, sparse.flops_per_gpu / 1e12
                ),
                "Speed-up": formatted("{:.2f}x", dense.step / sparse.step),
                "Stages": formatted("{}, {}", dense.layout.stages, sparse.layout.stages),
                "Collectives": formatted("{:.2f}, {:.2f} s", dense.collectives, sparse.collectives),
                "p2p": formatted("{:.2f}, {:.2f} s", dense.p2p, sparse.p2p),
                "Bubble": formatted("{:.2f}, {:.2f} s", dense.bubble, sparse.bubble),
                "A replica's memory": formatted("{:+.0%}", (run.memory_share or memory) - 1),
            }
        )
    return table


def _beyond_published(pairs: dict[str, dict[int, PlanPair]]) -> Table:
    """Return each model's speed-up on each number of GPUs, and the numbers of stages that occur."""
    table = Table("beyond", "Predicted speed-up at 90%")
    for model, by_gpus in pairs.items():
        stages = dict.fromkeys(
            f"{dense.layout.stages}, {sparse.layout.stages}" for dense, sparse in by_gpus.values()
        )
        speed_ups = {
            f"{gpus:,} GPUs": ratio(one.dense.step / one.sparse.step) for gpus, one in by_gpus.items()
        }
        table.rows.append({"Predicted speed-up": model, "Stages": " or ".join(stages), **speed_ups})
    return table


def _plot(pairs: dict[str, dict[int, PlanPair]]) -> Figure:
    figure = Figure((10, 3.6), layout="constrained")
    for axes, (model, by_gpus) in zip(figure.subplots(1, len(pairs), sharey=True), pairs.items()):
        for name, style, line in zip(("dense", "90% sparse"), ("ko--", "C0o--"), zip(*by_gpus.values())):
            axes.plot(GPUS, [one.flops_per_gpu / 1e12 for one in line], style, label=name)
        axes.set(title=f"{model}, {LARGE_BATCH} sequences a step", xlabel="V100s", xscale="log")
        axes.set_xticks(GPUS, map(str, GPUS))
        axes.minorticks_off()
    figure.axes[0].set(ylabel="predicted TFLOP/s per GPU", ylim=(0, None))
    figure.axes[0].legend()
    return figure


def main() -> None:
    parser = command_line("benchmarks.published", __doc__)
    run = Run("published", parser, parser.parse_args())
    cluster = fitted_summit()
    pairs = {
        model: {gpus: _plan_pair(PublishedRun(model, gpus, 0.9), cluster, LARGE_BATCH) for gpus in GPUS}
        for model in LARGE_MODELS
    }
    run.add("published", [_constants(cluster), _beside_published(cluster), _beyond_published(pairs)])
    run.save_plot(_plot(pairs), "published", "Predictions, not measurements")


if __name__ == "__main__":
    main()
