"""A transformer's memory and time on a grid. docs/planner.md explains each term."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from ..pipeline.gradients import BUCKETS
from ..pipeline.partition import balance
from ..pipeline.schedule import Pass, default_in_flight
from .simulation import makespan

# Bytes: a float32 weight, its gradient and Adam's two moments.
_STATE, _GRADIENT = 16, 4
# A mask has a bit for each entry or, where that is less, an index for each kept one.
_MASK_BIT, _INDEX = 1 / 8, 4
# What a block saves for backward under fused attention, in vectors of the model's width for each token.
_SAVED_VECTORS = 17
# The rest is the CUDA context, communication buffers and fragmentation.
_USABLE_MEMORY = 0.85


@dataclass(frozen=True)
class Job:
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
        """With the head tied to the embedding."""
        return (12 * self.layers * self.width + self.vocabulary + self.context) * self.width


@dataclass(frozen=True)
class Cluster:
    """In bytes, seconds and FLOPs. Links are each GPU's own share, in each direction."""

    gpus: int
    gpus_per_node: int
    memory: float
    flops: float
    sparse_speed: float
    link: float
    node_link: float
    latency: float


class Plan(NamedTuple):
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
        return self.compute + self.p2p + self.bubble + self.collectives

    @property
    def flops_per_gpu(self) -> float:
        """As the field counts it: the dense model's operations, recomputation included."""
        return self.dense_flops / self.step / (self.stages * self.replicas)


class _Stage(NamedTuple):
    blocks: int
    parameters: int
    forward_flops: float


def _cut(job: Job, stages: int) -> list[_Stage]:
    """The embedding joins the first block and the head the last. Operations are for one token."""
    table = job.vocabulary * job.width
    flops = [24 * job.width**2 + 4 * job.context * job.width] * job.layers
    flops[-1] += 2 * table
    weights = [12 * job.width**2] * job.layers
    weights[0] += table + job.context * job.width
    weights[-1] += table * (stages > 1)
    edges = [0, *balance(flops, stages), job.layers]
    return [_Stage(b - a, sum(weights[a:b]), sum(flops[a:b])) for a, b in itertools.pairwise(edges)]


def _microbatches(job: Job, replicas: int) -> int:
    return math.ceil(job.batch / replicas / job.microbatch)


def state_bytes(sparsity: float | None) -> float:
    """For each parameter, kept or pruned."""
    if sparsity is None:
        return _STATE
    return _STATE * (1 - sparsity) + min(_MASK_BIT, _INDEX * (1 - sparsity))


def memory(job: Job, gpus: int, stages: int, sparsity: float | None) -> float:
    """The bytes that the fullest GPU needs. A sparsity of None stands for the dense model."""
    tokens = job.microbatch * job.context
    vector = tokens * job.width * job.activation_bytes
    state = state_bytes(sparsity)
    # The largest matrix and its gradient, dense, for the length of one product.
    temporary = 2 * job.activation_bytes * job.width * max(4 * job.width, job.vocabulary)
    needs = []
    for number, stage in enumerate(_cut(job, stages)):
        last = number == stages - 1
        in_flight = 1 if last else min(default_in_flight(stages), _microbatches(job, gpus // stages))
        saved = in_flight * stage.blocks
        saved = saved + _SAVED_VECTORS if job.checkpoint else saved * _SAVED_VECTORS
        logits = last * tokens * job.vocabulary * (job.activation_bytes + 4)
        needs.append(stage.parameters * state + saved * vector + logits + temporary)
    return max(needs)


def possible_stages(job: Job, cluster: Cluster) -> list[int]:
    return [stages for stages in range(1, min(job.layers, cluster.gpus) + 1) if cluster.gpus % stages == 0]


def fits(cluster: Cluster, nbytes: float) -> bool:
    return nbytes <= _USABLE_MEMORY * cluster.memory


def fewest_stages(job: Job, cluster: Cluster, sparsity: float | None) -> int | None:
    counts = possible_stages(job, cluster)
    return next((n for n in counts if fits(cluster, memory(job, cluster.gpus, n, sparsity))), None)


def _all_reduce(cluster: Cluster, nbytes: float, ranks: int, link: float) -> float:
    return 2 * (ranks - 1) / ranks * nbytes / link + 2 * BUCKETS * math.log2(ranks) * cluster.latency


def predict(job: Job, cluster: Cluster, stages: int, sparsity: float | None) -> Plan:
    cut, replicas = _cut(job, stages), cluster.gpus // stages
    count, tokens = _microbatches(job, replicas), job.microbatch * job.context
    speed = cluster.flops * (1 if sparsity is None else cluster.sparse_speed)
    backward = 3 if job.checkpoint else 2
    forwards = [stage.forward_flops * tokens / speed for stage in cut]
    passes = [{Pass.FORWARD: seconds, Pass.BACKWARD: backward * seconds} for seconds in forwards]

    def link_before(stage: int) -> float:
        """The slowest replica's."""
        ranks = range(stage, min(cluster.gpus, stages * cluster.gpus_per_node), stages)
        return cluster.link if any(rank % cluster.gpus_per_node == 0 for rank in ranks) else cluster.node_link

    transfers = [tokens * job.width * job.activation_bytes / link_before(s) for s in range(1, stages)]
    compute = count * (1 + backward) * max(forwards)
    instant = max(compute, makespan(passes, [0.0] * (stages - 1), 0.0, count))
    pipelined = max(instant, makespan(passes, transfers, cluster.latency, count))

    # The first stage ends last. Its buckets start during its last backward pass, and the tied table after it.
    link = cluster.link if cluster.gpus > cluster.gpus_per_node else cluster.node_link
    gradient, tied = _GRADIENT * (1 - (sparsity or 0)), job.vocabulary * job.width * (stages > 1)
    buckets = _all_reduce(cluster, gradient * (cut[0].parameters - tied), replicas, link)
    exposed = max(buckets - passes[0][Pass.BACKWARD] * (1 - 1 / BUCKETS), buckets / BUCKETS)
    exposed += _all_reduce(cluster, gradient * tied, 2 * replicas, link) if tied else 0

    flops = (1 + backward) * sum(stage.forward_flops for stage in cut) * job.batch * job.context
    parts = compute, pipelined - instant, instant - compute, exposed
    return Plan(stages, replicas, count, memory(job, cluster.gpus, stages, sparsity), *parts, flops)
