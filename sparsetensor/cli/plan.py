"""The arguments of `sparsetensor plan`, and what it prints and draws."""

import argparse
import math
from collections.abc import Mapping
from pathlib import Path

from ..base import text
from ..files.atomic import replacing
from ..planning import costs
from ..planning.costs import Cluster, Job, Plan
from . import numbers

# The number of layers and the width of each size of GPT-3.
MODELS = {
    "125M": (12, 768),
    "350M": (24, 1024),
    "760M": (24, 1536),
    "1.3B": (24, 2048),
    "2.7B": (32, 2560),
    "6.7B": (32, 4096),
    "13B": (40, 5120),
    "175B": (96, 12288),
}
PARTS = ("compute", "p2p", "bubble", "collectives")
# A batch of more tokens than this was probably meant as a number of tokens.
_MOST_USUAL_TOKENS = 10**8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to its parser."""
    count, layers = numbers.count(10**9, k=1024), numbers.count(1000)
    memory = numbers.amount(numbers.BYTES, "GB", plausible=(0, 4000))
    flops = numbers.amount(numbers.FLOPS, "TFLOP/s", plausible=(0, 1e6))
    ratio = numbers.amount(numbers.RATIO, "x", plausible=(0, 50))
    link = numbers.amount(numbers.BITS_A_SECOND, "Gbit/s", plausible=(0, 1e6))
    latency = numbers.amount(numbers.SECONDS, "us", plausible=(0.001, 1e7))
    job, cluster = map(parser.add_argument_group, ("the model and its batch", "the cluster"))
    job.add_argument(
        "--model",
        type=numbers.count(10**13),
        metavar="SIZE",
        help=f"the number of parameters, such as 7B or 7e9. These have GPT-3's shapes: {', '.join(MODELS)}",
    )
    cluster.add_argument("--gpus", type=count, required=True, metavar="N", help="how many in all")
    for group, flag, kind, default, meaning in (
        (job, "layers", layers, None, "transformer blocks; it overrides --model's"),
        (job, "width", count, None, "the hidden size; it overrides --model's"),
        (job, "sparsity", numbers.fraction(), 0.9, "the fraction of weights that is pruned"),
        (job, "vocabulary", numbers.count(10**9), 50257, "tokens"),
        (job, "context", count, 2048, "tokens a sequence"),
        (job, "batch", count, 512, "sequences a step, on all GPUs together"),
        (job, "microbatch", count, 1, "sequences a microbatch"),
        (cluster, "memory", memory, 80, "GB on each GPU"),
        (cluster, "tflops", flops, 400, "TFLOP/s that one GPU sustains on the dense model"),
        (cluster, "sparse-speed", ratio, 0.91, "the sparse model's speed on one GPU, over the dense one's"),
        (cluster, "gpus-per-node", count, 8, "GPUs in one machine"),
        (cluster, "link", link, 100, "Gbit/s between machines, for each GPU and direction"),
        (cluster, "node-link", link, 1600, "Gbit/s inside a machine, for each GPU and direction"),
        (cluster, "latency", latency, 20, "microseconds a message"),
        (cluster, "stages", count, None, "predict for this many, and not for the fewest that fit"),
    ):
        meaning += "" if default is None else f" (default: {default})"
        group.add_argument(f"--{flag}", type=kind, default=default, metavar="N", help=meaning)
    job.add_argument("--fp32", action="store_true", help="32-bit activations, not 16-bit autocast")
    job.add_argument("--no-checkpoint", action="store_true", help="keep activations, and recompute none")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw it, as .png, .svg or .pdf")


def _layers_and_width(parameters: int, table_rows: int) -> tuple[int, int]:
    """Return GPT-3's shape of this size, or else the nearest one's layers with a width that gives the size.

    `table_rows` is the number of embedded tokens and positions.
    """
    shapes = {numbers.count(10**13)(name): shape for name, shape in MODELS.items()}
    if parameters in shapes:
        return shapes[parameters]
    layers, _ = shapes[min(shapes, key=lambda size: abs(math.log(size / parameters)))]
    # This solves `Job.parameters` for the width.
    width = (math.sqrt(table_rows**2 + 48 * layers * parameters) - table_rows) / (24 * layers)
    if width < 8:
        raise ValueError(f"--model counts parameters, and {parameters:,} are too few: 7B is seven billion")
    return layers, round(width)


def _job_and_cluster(options: argparse.Namespace) -> tuple[Job, Cluster]:
    """Convert the flags to the planner's units: bytes, seconds and operations."""
    table_rows = options.vocabulary + options.context
    layers, width = _layers_and_width(options.model, table_rows) if options.model else (None, None)
    layers, width = options.layers or layers, options.width or width
    if not (layers and width):
        raise ValueError("give the transformer's size: --model, or --layers and --width")
    job = Job(
        layers=layers,
        width=width,
        vocabulary=options.vocabulary,
        context=options.context,
        batch=options.batch,
        microbatch=options.microbatch,
        checkpoint=not options.no_checkpoint,
        activation_bytes=4 if options.fp32 else 2,
    )
    cluster = Cluster(
        gpus=options.gpus,
        gpus_per_node=options.gpus_per_node,
        memory=options.memory * 1e9,
        flops=options.tflops * 1e12,
        sparse_speed=options.sparse_speed,
        link=options.link * 1e9 / 8,
        node_link=options.node_link * 1e9 / 8,
        latency=options.latency / 1e6,
    )
    return job, cluster


def _dense_and_sparse_plans(options: argparse.Namespace) -> tuple[Plan, Plan]:
    """Predict both models. One that fits on no grid is given the most stages that there can be."""
    job, cluster = _job_and_cluster(options)
    possible = costs.possible_stages(job, cluster)
    if options.stages not in (None, *possible):
        raise ValueError(f"--stages must divide the GPUs and leave each stage a layer: one of {possible}")

    def plan(sparsity: float | None) -> Plan:
        stages = options.stages or costs.fewest_stages(job, cluster, sparsity) or possible[-1]
        return costs.predict(job, cluster, stages, sparsity)

    return plan(sparsity=None), plan(options.sparsity)


def run(options: argparse.Namespace) -> int:
    """Print the dense and the sparse model's predictions side by side, and draw them if asked.

    Returns:
        The exit status, which is 1 if the sparse model does not fit.
    """
    job, cluster = _job_and_cluster(options)
    plans = dict(zip(("dense", f"{100 * options.sparsity:g}% sparse"), _dense_and_sparse_plans(options)))
    title = f"{job.parameters / 1e9:,.3g}B parameters on {cluster.gpus} x {options.memory:g} GB"
    too_large = [name for name, plan in plans.items() if not costs.fits(cluster, plan.memory)]
    if options.plot:
        _draw(plans, too_large, title, options.plot)
    dense, sparse = plans.values()
    rows = [
        ["stages x replicas", *(f"{plan.stages} x {plan.replicas}" for plan in plans.values())],
        ["microbatches", *(str(plan.microbatches) for plan in plans.values())],
        ["memory a GPU", *(text.size(round(plan.memory)) for plan in plans.values())],
        ["TFLOP/s a GPU", *(f"{plan.flops_per_gpu / 1e12:.3g}" for plan in plans.values())],
        *([part, *(f"{getattr(plan, part):.3f} s" for plan in plans.values())] for part in (*PARTS, "step")),
    ]
    print(f"{title}: a prediction, not a measurement\n\n{text.table(['', *plans], rows[:-1], rows[-1])}\n")
    for name in too_large:
        print(f"The {name} model does not fit, with {plans[name].stages} as the number of stages.")
    if not too_large:
        print(f"The sparse model trains at {dense.step / sparse.step:.2f} times the dense one's speed.")
    if max(plan.replicas for plan in plans.values()) * job.microbatch > job.batch:
        print("The batch is too small to give every replica a whole microbatch: raise --batch.")
    if (tokens := job.batch * job.context) > _MOST_USUAL_TOKENS:
        print(f"A step has {tokens:,} tokens: --batch counts sequences, not tokens.")
    return 0 if costs.fits(cluster, sparse.memory) else 1


def _draw(plans: Mapping[str, Plan], too_large: list[str], title: str, path: Path) -> None:
    """Write a chart with one bar for each plan, divided into the parts of its step."""
    kind = path.suffix.lower()[1:]
    if kind not in ("png", "svg", "pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, but is {str(path)!r}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    figure = Figure((8, 2.8), layout="constrained")
    axes, left = figure.subplots(), [0.0] * len(plans)
    names = [
        f"{name}\n{plan.stages} x {plan.replicas}" + "\ndoes not fit" * (name in too_large)
        for name, plan in plans.items()
    ]
    for part, colour in zip(PARTS, ("lightgray", "C0", "C1", "C3")):
        widths = [getattr(plan, part) for plan in plans.values()]
        bars = axes.barh(names, widths, left=left, color=colour, label=part)
        left = [start + width for start, width in zip(left, widths)]
    axes.bar_label(bars, [f" {seconds:.3g} s" for seconds in left])
    axes.set(title=title, xlabel="predicted seconds a step", ylabel="stages x replicas")
    axes.set_xlim(0, 1.15 * max(left))
    axes.invert_yaxis()
    figure.legend(loc="outside right center")
    with replacing(path) as draft:
        figure.savefig(draft, format=kind, dpi=100)
