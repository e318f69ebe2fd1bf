"""The planner's predictions beside Singh and Bhatele's results on Summit, and beyond them. Nothing is run.

Two constants are fitted, to the two published dense figures alone: a V100's sustained TFLOP/s, and its link.
"""

import dataclasses

import numpy as np
from matplotlib.figure import Figure

from sparsetensor.cli.plan import MODELS
from sparsetensor.planning import costs
from sparsetensor.planning.costs import Cluster, Job, Plan

from . import run as output
from .table import Table

# Six 16 GB V100s a node, on 50 GB/s NVLinks. Sparse compute took 10% longer in the 2.7B run on 384 GPUs.
SUMMIT = Cluster(0, 6, 16e9, flops=0, sparse_speed=0.91, link=0, node_link=50e9, latency=20e-6)
# Assumed: GPT-3's batch of a million tokens.
BATCH = 512
# Model, GPUs and sparsity; then TFLOP/s a GPU, dense and sparse, and what else was reported.
PUBLISHED = {
    ("1.3B", 192, 0.8): (26.18, 30.29, ""),
    ("2.7B", 384, 0.8): (22.39, 27.0, "collectives -66%, bubble -6%"),
    ("2.7B", 512, 0.9): (None, None, "34% faster, communication -40%, memory -74%"),
}
SCALES = {"2.7B": 4096, "6.7B": 4096}
GPUS = [192, 384, 768, 1536, 3072, 6144]


def plan(model: str, gpus: int, sparsity: float | None, cluster: Cluster, batch: int = BATCH) -> Plan:
    job = Job(*MODELS[model], 50257, 2048, batch, microbatch=1, checkpoint=True, activation_bytes=2)
    cluster = dataclasses.replace(cluster, gpus=gpus)
    stages = costs.fewest_stages(job, cluster, sparsity)
    if stages is None:
        raise ValueError(f"{model} fits on no grid of {gpus} GPUs")
    return costs.predict(job, cluster, stages, sparsity)


def fitted() -> Cluster:
    """The point of a grid that comes closest."""

    def error(cluster: Cluster) -> float:
        return sum(
            np.log(plan(model, gpus, None, cluster).flops_per_gpu / 1e12 / dense) ** 2
            for (model, gpus, _), (dense, *_) in PUBLISHED.items()
            if dense
        )

    grid = ((tflops, gigabits) for tflops in range(30, 126) for gigabits in range(2, 101, 2))
    return min((dataclasses.replace(SUMMIT, flops=t * 1e12, link=g * 1e9 / 8) for t, g in grid), key=error)


def _pair(dense: Plan, sparse: Plan) -> dict[str, str]:
    return {
        "stages": f"{dense.stages} -> {sparse.stages}",
        "TFLOP/s a GPU": f"{dense.flops_per_gpu / 1e12:.1f} -> {sparse.flops_per_gpu / 1e12:.1f}",
        "speed-up": f"{dense.step / sparse.step:.2f}",
    }


def beside_published(cluster: Cluster) -> Table:
    table = Table("Predicted, beside published")
    for (model, gpus, sparsity), (before, after, other) in PUBLISHED.items():
        dense, sparse = (plan(model, gpus, s, cluster) for s in (None, sparsity))
        row = {"run": f"{model}, {gpus} GPUs, {sparsity:.0%}", **_pair(dense, sparse)}
        for part in ("collectives", "p2p", "bubble"):
            row[part] = f"{getattr(dense, part):.2f} -> {getattr(sparse, part):.2f} s"
        row["memory of a replica"] = f"{sparse.memory * sparse.stages / dense.memory / dense.stages - 1:+.0%}"
        figures = f"{before} -> {after}, {after / before:.2f}" if before and after else ""
        table.rows.append(row | {"published": "; ".join(filter(None, (figures, other)))})
    return table


def beyond(cluster: Cluster) -> tuple[Table, Figure]:
    table, figure = Table("Predicted, at 90%"), Figure((10, 3.6), layout="constrained")
    for axes, (model, batch) in zip(figure.subplots(1, len(SCALES), sharey=True), SCALES.items()):
        plans = [[plan(model, gpus, sparsity, cluster, batch) for gpus in GPUS] for sparsity in (None, 0.9)]
        table.rows += [{"model": model, "GPUs": gpus, **_pair(*pair)} for gpus, *pair in zip(GPUS, *plans)]
        for name, style, line in zip(("dense", "90% sparse"), ("ko--", "C0o--"), plans):
            axes.plot(GPUS, [one.flops_per_gpu / 1e12 for one in line], style, label=name)
        axes.set(title=f"{model}, {batch} sequences a step", xlabel="V100s", xscale="log")
        axes.set_xticks(GPUS, map(str, GPUS))
        axes.minorticks_off()
    figure.axes[0].set(ylabel="predicted TFLOP/s a GPU", ylim=(0, None))
    figure.axes[0].legend()
    return table, figure


def main() -> None:
    parser = output.command("benchmarks.published", __doc__)
    args = parser.parse_args()
    cluster = fitted()
    print(f"Fitted: {cluster.flops / 1e12:g} TFLOP/s, and {cluster.link * 8 / 1e9:g} Gbit/s a GPU\n")
    table, figure = beyond(cluster)
    print(beside_published(cluster).markdown(), table.markdown(), sep="\n")
    output.save(figure, args.out / "published.png", "Predictions, not measurements")


if __name__ == "__main__":
    main()
