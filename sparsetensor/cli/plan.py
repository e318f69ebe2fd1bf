"""`sparsetensor plan`: finding the fastest layout for training a model on a cluster.

This module turns the options into a job and a cluster. The search and the cost model are in `planning/`.
"""

import argparse
import dataclasses
import math
import re
from pathlib import Path

from ..files import folders
from ..planning import search, shapes
from ..planning.jobs import Cluster, Job, Layout, Precision, Transport
from ..planning.launching import launch_lines
from ..planning.shapes import GPT3_SIZES, Transformer
from ..planning.stages import fits
from . import numbers, plan_report
from .language_options import INSTALL_ADVICE

_SIZE = numbers.count(10**13)
_MEANT_AS_A_NUMBER = re.compile(r"[-+]?\d[-+\d.,_ e]*[a-z]{0,2}", re.IGNORECASE)
# If a step has more tokens than this, --batch was probably given in tokens and not in sequences.
_MOST_USUAL_TOKENS = 10**8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to its parser."""
    count, layers = numbers.count(10**9, k=1024), numbers.count(1000)
    memory = numbers.amount(numbers.BYTES, "GB", plausible=(0, 4000))
    flops = numbers.amount(numbers.FLOPS, "TFLOP/s", plausible=(0, 1e6))
    ratio = numbers.amount(numbers.RATIO, "x", plausible=(0, 50))
    link = numbers.amount(numbers.BITS_PER_SECOND, "Gbit/s", plausible=(0, 1e6))
    latency = numbers.amount(numbers.SECONDS, "us", plausible=(0.001, 1e7))
    job, cluster = map(parser.add_argument_group, ("the model and its batch", "the cluster"))
    job.add_argument(
        "--model",
        type=_size_or_source,
        metavar="MODEL",
        help="a Hugging Face model's folder or name, or a number of parameters, such as 7B or 7e9. These "
        f"sizes use GPT-3's shapes: {', '.join(GPT3_SIZES)}",
    )
    cluster.add_argument("--gpus", type=count, required=True, metavar="N", help="the total number of GPUs")
    for group, flag, kind, default, meaning in (
        (job, "layers", layers, None, "the number of transformer blocks; overrides --model"),
        (job, "width", count, None, "the hidden size; overrides --model"),
        (
            job,
            "sparsity",
            numbers.fraction,
            0.9,
            "the fraction that is pruned, unless the model is a packed folder",
        ),
        (
            job,
            "vocabulary",
            numbers.count(10**9),
            50257,
            "the vocabulary size, unless the model has a config",
        ),
        (job, "context", count, 2048, "tokens per sequence"),
        (job, "batch", count, 512, "sequences per step, on all GPUs together"),
        (job, "microbatch", count, 1, "sequences per microbatch"),
        (cluster, "memory", memory, 80, "GB of memory per GPU"),
        (cluster, "tflops", flops, 400, "TFLOP/s that one GPU sustains on the dense model"),
        (cluster, "sparse-speed", ratio, 0.91, "the sparse model's speed on one GPU, relative to dense"),
        (cluster, "gpus-per-node", count, 8, "GPUs in one machine"),
        (cluster, "link", link, 100, "Gbit/s between machines, for each GPU and direction"),
        (cluster, "node-link", link, 1600, "Gbit/s inside a machine, for each GPU and direction"),
        (cluster, "host-link", link, 200, "Gbit/s between a GPU and its host's memory"),
        (cluster, "latency", latency, 20, "microseconds per message"),
        (
            cluster,
            "shard-overhead",
            latency,
            0,
            "microseconds of DTensor overhead per layer that GPU work does not hide",
        ),
        (cluster, "stages", count, None, "consider only pipelines with this many stages, without FSDP2"),
        (cluster, "tensor-parallel", count, None, "consider only this many tensor-parallel ranks"),
        (parser, "top", numbers.count(20), 3, "how many of the sparse model's best layouts to show"),
    ):
        meaning += "" if default is None else f" (default: {default})"
        group.add_argument(f"--{flag}", type=kind, default=default, metavar="N", help=meaning)
    job.add_argument("--fp32", action="store_true", help="32-bit activations, not 16-bit autocast")
    job.add_argument("--bf16", action="store_true", help="weights, gradients and moments in bfloat16")
    job.add_argument(
        "--eight-bit", action="store_true", help="8-bit moments, as under OnValues and AdamW8bit"
    )
    cluster.add_argument(
        "--transport",
        choices=[transport.value for transport in Transport],
        default=Transport.NCCL.value,
        help="how the ranks are started (default: %(default)s)",
    )
    job.add_argument("--no-checkpoint", action="store_true", help="turn activation checkpointing off")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also save a chart, as .png, .svg or .pdf")


def _size_or_source(word: str) -> int | str:
    """Return the number of parameters if the word is one, and otherwise the word, as a folder or a name."""
    try:
        return _SIZE(word)
    except argparse.ArgumentTypeError:
        if not word or (_MEANT_AS_A_NUMBER.fullmatch(word) and not Path(word).is_dir()):
            raise
        return word


def _layers_and_width(parameters: int, table_rows: int) -> tuple[int, int]:
    """Return the number of layers and the width of a GPT with this many parameters.

    A GPT-3 size uses GPT-3's shape. Any other size uses the layer count of the nearest GPT-3 size, and the
    width that gives the right total. `table_rows` is the number of token and position embeddings.
    """
    known = {_SIZE(name): shape for name, shape in GPT3_SIZES.items()}
    if parameters in known:
        return known[parameters]
    layers, _ = known[min(known, key=lambda size: abs(math.log(size / parameters)))]
    # Solve parameters = 12 * layers * width^2 + table_rows * width.
    width = (math.sqrt(table_rows**2 + 48 * layers * parameters) - table_rows) / (24 * layers)
    if width < 8:
        raise ValueError(f"--model counts parameters, and {parameters:,} are too few: 7B is seven billion")
    return layers, round(width)


def _transformer(options: argparse.Namespace) -> Transformer:
    if isinstance(options.model, str):
        if options.layers or options.width:
            raise ValueError(
                "--layers and --width describe a GPT, and --model names a model that has a config"
            )
        try:
            from ..integrations.huggingface.shapes import describe_for_planner
        except ImportError as error:
            raise ValueError(
                f"reading a model's config needs transformers ({error}): {INSTALL_ADVICE}"
            ) from None
        return describe_for_planner(options.model, options.sparsity)
    table_rows = options.vocabulary + options.context
    layers, width = _layers_and_width(options.model, table_rows) if options.model else (None, None)
    layers, width = options.layers or layers, options.width or width
    if not (layers and width):
        raise ValueError("give the transformer's size: --model, or --layers and --width")
    return shapes.gpt(layers, width, options.vocabulary, options.context, options.sparsity)


def _job_and_cluster(options: argparse.Namespace) -> tuple[Job, Cluster]:
    """Convert the flags to the planner's units: bytes, seconds and operations."""
    if options.fp32 and options.bf16:
        raise ValueError("--fp32 asks for 32-bit activations, which --bf16 weights do not give")
    job = Job(
        model=_transformer(options),
        context=options.context,
        batch=options.batch,
        microbatch=options.microbatch,
        checkpoint=not options.no_checkpoint,
        activation_bytes=4 if options.fp32 else 2,
        precision=Precision(2 if options.bf16 else 4, options.eight_bit),
    )
    cluster = Cluster(
        gpus=options.gpus,
        gpus_per_node=options.gpus_per_node,
        memory=options.memory * 1e9,
        flops=options.tflops * 1e12,
        sparse_speed=options.sparse_speed,
        link=options.link * 1e9 / 8,
        node_link=options.node_link * 1e9 / 8,
        host_link=options.host_link * 1e9 / 8,
        latency=options.latency / 1e6,
        transport=Transport(options.transport),
        shard_overhead=options.shard_overhead / 1e6,
    )
    return job, cluster


def _layouts(job: Job, cluster: Cluster, options: argparse.Namespace) -> list[Layout]:
    """Return the layouts that the flags allow."""
    layouts = search.possible_layouts(job, cluster)
    if (options.tensor_parallel or 1) > 1 and job.model.stack and job.model.heads == 1:
        raise ValueError(
            "the model has no tensor-parallel plan that is supported, or only one key-value head"
        )
    if options.tensor_parallel is not None:
        if options.tensor_parallel not in (possible := sorted({layout.shards for layout in layouts})):
            raise ValueError(
                f"--tensor-parallel must divide a machine's GPUs and the model's heads: one of {possible}. "
                "More than 1 needs torchrun, and no --eight-bit"
            )
        layouts = [layout for layout in layouts if layout.shards == options.tensor_parallel]
    if options.stages is not None:
        if options.stages not in (possible := sorted({layout.stages for layout in layouts})):
            raise ValueError(f"--stages must divide the GPUs and leave each stage a layer: one of {possible}")
        shards = options.tensor_parallel or 1
        layouts = [
            one for one in layouts if (one.stages, one.shards, one.fsdp) == (options.stages, shards, False)
        ]
    return layouts


def _sparsity(model: Transformer) -> float:
    """Return the fraction of the packed weights' entries that is pruned."""
    packed = [(weight.size, weight.density) for weight in model.weights if weight.density is not None]
    return (
        1 - sum(size * density for size, density in packed) / sum(size for size, _ in packed) if packed else 0
    )


def run(options: argparse.Namespace) -> int:
    """Print the best dense plan, the best few sparse plans, and the command that launches the best one.

    Returns:
        The exit status, which is 1 if the sparse model does not fit.
    """
    job, cluster = _job_and_cluster(options)
    layouts = _layouts(job, cluster, options)
    model = job.model
    dense, *_ = search.best_plans(dataclasses.replace(job, model=model.dense()), cluster, layouts)
    sparse, *others = search.best_plans(job, cluster, layouts)[: options.top]
    plans = {"dense": dense, f"{round(100 * _sparsity(model), 2):g}% sparse": sparse}
    size = f"{model.parameters / 1e9:,.3g}B" if model.parameters >= 1e9 else f"{model.parameters / 1e6:.3g}M"
    title = f"{size} parameters on {cluster.gpus} x {options.memory:g} GB"
    too_large = [name for name, plan in plans.items() if not fits(cluster, plan.memory)]
    if options.plot:
        plan_report.draw(plans, too_large, title, options.plot)
    columns = [*plans.items(), *((f"choice {place}", plan) for place, plan in enumerate(others, start=2))]
    print(f"{title}: a prediction, not a measurement\n\n{plan_report.table(columns)}\n")
    for name in too_large:
        print(f"The {name} model does not fit. The table has the layout that comes nearest.")
    if not too_large:
        print(f"The sparse model trains at {dense.step / sparse.step:.2f} times the dense one's speed.")
    if max(plan.layout.replicas for plan in plans.values()) * job.microbatch > job.batch:
        print("The batch is too small to give every replica a whole microbatch: raise --batch.")
    if (tokens := job.batch * job.context) > _MOST_USUAL_TOKENS:
        print(f"A step has {tokens:,} tokens: --batch counts sequences, not tokens.")
    if not fits(cluster, sparse.memory):
        return 1
    source = options.model if isinstance(options.model, str) else None
    if source is not None and not (Path(source).is_dir() and folders.is_packed(Path(source))):
        print("The model is not a packed folder, so its sparsity is assumed: `sparsetensor prune` makes one.")
    lines = launch_lines(job, cluster, sparse, source)
    print("", "To start it:", "", *(f"    {line}".rstrip() for line in lines), sep="\n")
    return 0
