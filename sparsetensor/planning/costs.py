"""A model of a transformer's memory and time on a grid of GPUs. docs/planner.md explains each term.

Wherever a function takes a `sparsity`, None stands for the dense model.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from ..pipeline.gradients import BUCKETS
from ..pipeline.partition import balance
from ..pipeline.schedule import Pass, default_in_flight
from .simulation import makespan

# The state is a float32 weight, its gradient and Adam's two moments.
_STATE_BYTES, _GRADIENT_BYTES = 16, 4
# A mask has a bit for each entry or, where that is less, an index for each kept one.
_MASK_BIT_BYTES, _INDEX_BYTES = 1 / 8, 4
# What a block saves for backward under fused attention, in vectors of the model's width for each token.
_SAVED_VECTORS = 17
# The rest is the CUDA context, communication buffers and fragmentation.
_USABLE_MEMORY = 0.85
# A hop between GPUs is an envelope, two signals and then the tensor over NCCL, one after the other.
_MESSAGES_IN_A_HOP = 4


@dataclass(frozen=True)
class Job:
    """A transformer and its batch.

    Attributes:
        layers: the number of transformer blocks.
        width: the hidden size.
        vocabulary: the number of distinct tokens.
        context: the tokens in a sequence.
        batch: the sequences in a step, on all GPUs together.
        microbatch: the sequences in a microbatch.
        checkpoint: whether activations are recomputed in backward.
        activation_bytes: the size of one activation, 2 or 4.
    """

    layers: int
    width: int
    vocabulary: int
    context: int
    batch: int
    microbatch: int
    checkpoint: bool
    activation_bytes: int

    @property
    def parameters(self) -> int:
        """The number of weights, with the head tied to the embedding."""
        return (12 * self.layers * self.width + self.vocabulary + self.context) * self.width


@dataclass(frozen=True)
class Cluster:
    """The GPUs and their links. A link's speed is one GPU's own share, in each direction.

    Attributes:
        gpus: how many there are in all.
        gpus_per_node: how many there are in one machine.
        memory: the bytes on each GPU.
        flops: the operations a second that one GPU sustains on the dense model.
        sparse_speed: the sparse model's speed on one GPU, over the dense one's.
        link: the bytes a second between machines.
        node_link: the bytes a second inside a machine.
        latency: the seconds that any message takes.
    """

    gpus: int
    gpus_per_node: int
    memory: float
    flops: float
    sparse_speed: float
    link: float
    node_link: float
    latency: float


class Plan(NamedTuple):
    """The prediction for one grid.

    Attributes:
        stages, replicas: the grid.
        microbatches: how many each replica runs in a step.
        memory: the bytes that the fullest GPU needs.
        compute: the seconds of a step in which the slowest stage computes.
        p2p: the seconds that messages between stages add.
        bubble: the seconds that filling and draining the pipeline add.
        collectives: the seconds of all-reduces that backward does not hide.
        dense_flops: the dense model's operations in a step.
    """

    stages: int
    replicas: int
    microbatches: int
    memory: float
    compute: float
    p2p: float
    bubble: float
    collectives: float
    dense_flops: float

    @property
    def step(self) -> float:
        """The seconds that a step takes."""
        return self.compute + self.p2p + self.bubble + self.collectives

    @property
    def flops_per_gpu(self) -> float:
        """The throughput as the field counts it: the dense model's operations, recomputation included."""
        return self.dense_flops / self.step / (self.stages * self.replicas)


class _Stage(NamedTuple):
    """The size of one pipeline stage. `forward_flops` is for one token."""

    blocks: int
    parameters: int
    forward_flops: float


def _partition(job: Job, stages: int) -> list[_Stage]:
    """Balance the blocks over the stages. The embedding joins the first block, and the head the last."""
    table = job.vocabulary * job.width
    flops = [24 * job.width**2 + 4 * job.context * job.width] * job.layers
    flops[-1] += 2 * table
    weights = [12 * job.width**2] * job.layers
    weights[0] += table + job.context * job.width
    weights[-1] += table * (stages > 1)
    edges = [0, *balance(flops, stages), job.layers]
    return [_Stage(b - a, sum(weights[a:b]), sum(flops[a:b])) for a, b in itertools.pairwise(edges)]


def _microbatches(job: Job, replicas: int) -> int:
    """Return how many microbatches each replica runs in a step."""
    return math.ceil(job.batch / replicas / job.microbatch)


def state_bytes(sparsity: float | None) -> float:
    """Return the bytes of weights, gradients, optimizer state and mask for each parameter, kept or pruned."""
    if sparsity is None:
        return _STATE_BYTES
    return _STATE_BYTES * (1 - sparsity) + min(_MASK_BIT_BYTES, _INDEX_BYTES * (1 - sparsity))


def memory(job: Job, gpus: int, stages: int, sparsity: float | None) -> float:
    """Return the bytes that the fullest GPU needs."""
    tokens = job.microbatch * job.context
    vector = tokens * job.width * job.activation_bytes
    state = state_bytes(sparsity)
    # The largest matrix and its gradient, dense, for the length of one product.
    temporary = 2 * job.activation_bytes * job.width * max(4 * job.width, job.vocabulary)
    needs = []
    for number, stage in enumerate(_partition(job, stages)):
        last = number == stages - 1
        in_flight = 1 if last else min(default_in_flight(stages), _microbatches(job, gpus // stages))
        saved = in_flight * stage.blocks
        saved = saved + _SAVED_VECTORS if job.checkpoint else saved * _SAVED_VECTORS
        logits = last * tokens * job.vocabulary * (job.activation_bytes + 4)
        needs.append(stage.parameters * state + saved * vector + logits + temporary)
    return max(needs)


def possible_stages(job: Job, cluster: Cluster) -> list[int]:
    """Return the numbers of stages that divide the GPUs and leave each stage a block, in ascending order."""
    return [stages for stages in range(1, min(job.layers, cluster.gpus) + 1) if cluster.gpus % stages == 0]


def fits(cluster: Cluster, nbytes: float) -> bool:
    """Return whether one GPU has room for this many bytes."""
    return nbytes <= _USABLE_MEMORY * cluster.memory


def fewest_stages(job: Job, cluster: Cluster, sparsity: float | None) -> int | None:
    """Return the smallest number of stages with which the model fits, or None if there is none."""
    counts = possible_stages(job, cluster)
    return next((n for n in counts if fits(cluster, memory(job, cluster.gpus, n, sparsity))), None)


def _all_reduce_seconds(cluster: Cluster, nbytes: float, ranks: int, link: float) -> float:
    """Return the time to all-reduce this many bytes in buckets, over links of `link` bytes a second."""
    return 2 * (ranks - 1) / ranks * nbytes / link + 2 * BUCKETS * math.log2(ranks) * cluster.latency


def predict(job: Job, cluster: Cluster, stages: int, sparsity: float | None) -> Plan:
    """Predict the memory and the time of a step, with the model cut into this many stages."""
    partition, replicas = _partition(job, stages), cluster.gpus // stages
    count, tokens = _microbatches(job, replicas), job.microbatch * job.context
    speed = cluster.flops * (1 if sparsity is None else cluster.sparse_speed)
    backward = 3 if job.checkpoint else 2
    forwards = [stage.forward_flops * tokens / speed for stage in partition]
    passes = [{Pass.FORWARD: seconds, Pass.BACKWARD: backward * seconds} for seconds in forwards]

    def link_before(stage: int) -> float:
        """Return the speed of the link into this stage, in the replica where it is slowest."""
        node_starts = range(0, cluster.gpus, cluster.gpus_per_node)[:stages]
        return cluster.link if any(rank % stages == stage for rank in node_starts) else cluster.node_link

    transfers = [tokens * job.width * job.activation_bytes / link_before(s) for s in range(1, stages)]
    compute = count * (1 + backward) * max(forwards)
    without_transfers = max(compute, makespan(passes, [0.0] * (stages - 1), latency=0.0, microbatches=count))
    latency = _MESSAGES_IN_A_HOP * cluster.latency
    pipelined = max(without_transfers, makespan(passes, transfers, latency, count))

    # The first stage ends last. Its buckets start during its last backward pass, and the tied table after it.
    link = cluster.link if cluster.gpus > cluster.gpus_per_node else cluster.node_link
    gradient, tied = _GRADIENT_BYTES * (1 - (sparsity or 0)), job.vocabulary * job.width * (stages > 1)
    buckets = _all_reduce_seconds(cluster, gradient * (partition[0].parameters - tied), replicas, link)
    exposed = max(buckets - passes[0][Pass.BACKWARD] * (1 - 1 / BUCKETS), buckets / BUCKETS)
    exposed += _all_reduce_seconds(cluster, gradient * tied, 2 * replicas, link) if tied else 0

    flops = (1 + backward) * sum(stage.forward_flops for stage in partition) * job.batch * job.context
    return Plan(
        stages=stages,
        replicas=replicas,
        microbatches=count,
        memory=memory(job, cluster.gpus, stages, sparsity),
        compute=compute,
        p2p=pipelined - without_transfers,
        bubble=without_transfers - compute,
        collectives=exposed,
        dense_flops=flops,
    )
