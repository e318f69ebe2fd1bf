"""Cutting a model into pipeline stages, and predicting the memory and the FLOPs of each stage's GPUs."""

import itertools
import math
from typing import NamedTuple

from ..pipeline.partition import balance
from ..pipeline.schedule import default_in_flight
from .jobs import Cluster, Job, Layout
from .shapes import Part, Weight

# The fraction of a GPU's memory that a job can use. The CUDA context, communication buffers and fragmentation
# take the rest.
_USABLE_MEMORY = 0.85
# FSDP2 holds the current block and the next block unsharded, and a gradient for each.
_GATHERED_BLOCKS = 4


class Stage(NamedTuple):
    """One pipeline stage. `parts` is its blocks, plus the model's front or tail if the stage has them."""

    blocks: list[Part]
    parts: list[Part]
    weights: list[Weight]


def forward_flops(job: Job, part: Part, shards: int = 1) -> float:
    """Return the dense FLOPs per token of a part's forward pass, on each of `shards` ranks."""
    products = sum(2 * weight.size * weight.uses * weight.share(shards) for weight in part.weights)
    return products + 4 * job.context * part.attention_width / (shards if part.is_attention_sharded else 1)


def stages_of(job: Job, count: int) -> list[Stage]:
    """Balance the blocks over the stages. The front joins the first block, and the tail the last."""
    model = job.model
    flops = [forward_flops(job, block) for block in model.blocks]
    flops[-1] += forward_flops(job, model.tail)
    stages = []
    for start, stop in itertools.pairwise([0, *balance(flops, count), len(flops)]):
        blocks = list(model.blocks[start:stop])
        parts = [model.front] * (start == 0) + blocks + [model.tail] * (stop == len(flops))
        weights = model.weights if count == 1 else [weight for part in parts for weight in part.weights]
        stages.append(Stage(blocks, parts, weights))
    return stages


def microbatches(job: Job, replicas: int) -> int:
    """Return how many microbatches each replica runs in a step."""
    return math.ceil(job.batch / replicas / job.microbatch)


def value_bytes(job: Job, weights: list[Weight] | tuple[Weight, ...], shards: int) -> float:
    """Return the bytes of these weights' values on one rank. Their gradients have the same size."""
    return sum(job.precision.value_bytes(weight) * weight.share(shards) for weight in weights)


def state_bytes(job: Job, stage: Stage, layout: Layout) -> float:
    """Return the bytes of weights, gradients, optimizer state and masks on each of the stage's GPUs."""
    precision, sharers = job.precision, layout.replicas if layout.fsdp else 1
    return sum(
        (precision.state_bytes(weight) / sharers + precision.mask_bytes(weight)) * weight.share(layout.shards)
        for weight in stage.weights
    )


def _saved_activations(block: Part, width: int, shards: int) -> float:
    """Estimate the activations per token that a block saves: each product's input and output."""
    saved = float(width)
    for weight in (weight for weight in block.weights if weight.uses):
        other_side = weight.size * weight.uses / width
        saved += width + other_side * weight.share(shards)
    return saved


def memory(job: Job, stages: list[Stage], layout: Layout) -> float:
    """Return the bytes that the fullest GPU needs."""
    model, shards, tokens = job.model, layout.shards, job.microbatch * job.context
    # Dense copies of the largest matrix and of its gradient exist during one product.
    temporary = 2 * job.activation_bytes * max(weight.size * weight.share(shards) for weight in model.weights)
    needs = []
    for stage in stages:
        is_last = stage is stages[-1]
        in_flight = 1 if is_last else min(default_in_flight(len(stages)), microbatches(job, layout.replicas))
        by_block = [_saved_activations(block, model.width, shards) for block in stage.blocks]
        saved = (
            in_flight * len(by_block) * model.width + max(by_block)
            if job.checkpoint
            else in_flight * sum(by_block)
        )
        need = state_bytes(job, stage, layout) + saved * tokens * job.activation_bytes + temporary
        need += is_last * tokens * model.outputs * (job.activation_bytes + 4)
        if layout.fsdp:
            need += _GATHERED_BLOCKS * max(value_bytes(job, block.weights, shards) for block in stage.blocks)
            need += 2 * value_bytes(job, (*model.front.weights, *model.tail.weights), shards)
        needs.append(need)
    return max(needs)


def fits(cluster: Cluster, nbytes: float) -> bool:
    """Return whether one GPU has room for this many bytes."""
    return nbytes <= _USABLE_MEMORY * cluster.memory
