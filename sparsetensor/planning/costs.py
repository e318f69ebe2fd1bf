"""Predicting the time of a training step for one layout. docs/reference/planner.md explains each term."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..pipeline.gradients import BUCKETS
from ..pipeline.schedule import Pass
from .jobs import Cluster, Job, Layout, Transport
from .simulation import makespan
from .stages import Stage, forward_flops, memory, microbatches, stages_of, state_bytes, value_bytes

# A hop is one message between neighbouring stages. It pays the latency once for the envelope and once for the
# tensor. Over NCCL it also pays for two signals in between.
_LATENCIES_PER_HOP, _LATENCIES_PER_NCCL_HOP = 2, 4


class Plan(NamedTuple):
    """The prediction for one layout.

    Attributes:
        layout: how the GPUs are divided into stages, replicas and shards.
        microbatches: the number of microbatches that each replica runs in a step.
        state: the bytes of weights, gradients, optimizer state and masks on the GPU that has the most.
        memory: the peak bytes on the GPU that needs the most.
        compute: the seconds per step that the slowest stage spends computing.
        p2p: the seconds that messages between stages add.
        bubble: the seconds that filling and draining the pipeline add.
        collectives: the seconds of all-reduces and all-gathers that do not overlap with computation.
        dense_flops: the floating-point operations of the dense model in a step.
    """

    layout: Layout
    microbatches: int
    state: float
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
        """FLOP/s per GPU, counted as is usual: the dense model's operations, including recomputation."""
        return self.dense_flops / self.step / self.layout.gpus


def predict(job: Job, cluster: Cluster, layout: Layout) -> Plan:
    """Predict the memory and the time of a step."""
    stages = stages_of(job, layout.stages)
    count = microbatches(job, layout.replicas)
    tokens = job.microbatch * job.context
    backward = 3 if job.checkpoint else 2  # The cost of a backward pass, in forward passes.
    speed = cluster.flops * (cluster.sparse_speed if job.model.is_packed else 1)
    forwards = [
        sum(forward_flops(job, part, layout.shards) for part in s.parts) * tokens / speed for s in stages
    ]
    passes = [_tensor_parallel_seconds(job, cluster, stage, layout.shards) for stage in stages]
    for seconds, forward in zip(passes, forwards):
        seconds[Pass.FORWARD] += forward
        seconds[Pass.BACKWARD] += backward * forward

    compute = count * (1 + backward) * max(forwards)
    busy = count * max(sum(each.values()) for each in passes)
    fixed_order = layout.shards > 1
    without_hops = max(busy, makespan(passes, [0.0] * (len(stages) - 1), 0.0, count, fixed_order=fixed_order))
    pipelined = max(
        without_hops, makespan(passes, *_hops(job, cluster, layout), count, fixed_order=fixed_order)
    )
    if layout.fsdp:
        exposed = count * _exposed_under_fsdp(job, cluster, layout, stages[0], passes[0])
    else:
        exposed = _exposed_gradient_sums(job, cluster, layout, stages[0], passes[0][Pass.BACKWARD])
    flops = sum(forward_flops(job, part) for stage in stages for part in stage.parts)
    return Plan(
        layout=layout,
        microbatches=count,
        state=max(state_bytes(job, stage, layout) for stage in stages),
        memory=memory(job, stages, layout),
        compute=compute,
        p2p=pipelined - without_hops,
        bubble=without_hops - busy,
        collectives=max(0.0, busy - compute) + exposed,
        dense_flops=(1 + backward) * flops * job.batch * job.context,
    )


def _all_reduce_seconds(cluster: Cluster, nbytes: float, ranks: int, link: float, calls: int) -> float:
    """Return the time to all-reduce `nbytes` in `calls` calls, over links of `link` bytes per second."""
    return 2 * (ranks - 1) / ranks * nbytes / link + 2 * calls * math.log2(ranks) * cluster.latency


def _through_host(cluster: Cluster, link: float) -> float:
    """Return a link's effective bandwidth if the data is copied through host memory at both ends."""
    return 1 / (1 / link + 2 / cluster.host_link)


def _replicas_link(cluster: Cluster) -> float:
    return cluster.link if cluster.gpus > cluster.gpus_per_node else cluster.node_link


def _tensor_parallel_seconds(job: Job, cluster: Cluster, stage: Stage, shards: int) -> dict[Pass, float]:
    """Return the seconds that tensor parallelism adds to each pass. They do not overlap with computation."""
    link = cluster.node_link if cluster.gpus_per_node % shards == 0 else _replicas_link(cluster)
    nbytes = job.microbatch * job.context * job.activation_bytes

    def seconds(sums: Iterable[tuple[float, ...]]) -> float:
        numbers = [number for of_part in sums for number in of_part]
        return _all_reduce_seconds(cluster, sum(numbers) * nbytes, shards, link, len(numbers))

    recomputed = seconds(block.forward_sums for block in stage.blocks) if job.checkpoint else 0
    overhead = cluster.shard_overhead * len(stage.weights) / 2 if shards > 1 else 0
    return {
        Pass.FORWARD: seconds(part.forward_sums for part in stage.parts) + overhead,
        Pass.BACKWARD: seconds(part.backward_sums for part in stage.parts) + recomputed + overhead,
    }


def _hops(job: Job, cluster: Cluster, layout: Layout) -> tuple[list[float], float]:
    """Return a message's transfer time on each link between stages, and the latency before a transfer."""
    by_nccl = cluster.transport is Transport.NCCL and layout.shards == 1
    is_direct = by_nccl or cluster.transport is Transport.CUDA_AWARE_MPI
    nbytes = job.microbatch * job.context * job.model.width * job.activation_bytes
    # A stage receives its input from another machine if, in any replica, it holds a machine's first rank.
    node_starts = range(0, cluster.gpus, cluster.gpus_per_node)[: layout.stages * layout.shards]
    remote = {rank // layout.shards % layout.stages for rank in node_starts}
    links = (cluster.link if stage in remote else cluster.node_link for stage in range(1, layout.stages))
    transfers = [nbytes / (link if is_direct else _through_host(cluster, link)) for link in links]
    return transfers, (_LATENCIES_PER_NCCL_HOP if by_nccl else _LATENCIES_PER_HOP) * cluster.latency


def _exposed_gradient_sums(
    job: Job, cluster: Cluster, layout: Layout, first: Stage, backward: float
) -> float:
    """Return the seconds that the gradient all-reduces continue after the last backward pass.

    The first stage finishes last. Its buckets start during its last backward pass, and the all-reduce of the
    tied embedding starts after that pass.
    """
    link = _replicas_link(cluster)
    link = _through_host(cluster, link) if cluster.transport is Transport.MPI else link
    # MPI reduces in float32.
    widening = 1 if cluster.transport is Transport.NCCL else 4 / job.precision.itemsize
    ties = [job.model.tied] if job.model.tied is not None and layout.stages > 1 else []
    own, tied = (widening * value_bytes(job, weights, layout.shards) for weights in (first.weights, ties))
    buckets = _all_reduce_seconds(cluster, own - tied, layout.replicas, link, BUCKETS)
    exposed = max(buckets - backward * (1 - 1 / BUCKETS), buckets / BUCKETS)
    return exposed + (_all_reduce_seconds(cluster, tied, 2 * layout.replicas, link, 1) if ties else 0)


def _exposed_under_fsdp(
    job: Job, cluster: Cluster, layout: Layout, stage: Stage, passes: dict[Pass, float]
) -> float:
    """Return the seconds that FSDP2's collectives add to a microbatch.

    The forward pass all-gathers the weights. The backward pass all-gathers them again, and reduce-scatters
    the gradients. Each of these three collectives costs half an all-reduce, and overlaps with another block's
    computation.
    """
    nbytes, blocks = value_bytes(job, stage.weights, layout.shards), len(stage.parts)
    one = _all_reduce_seconds(cluster, nbytes, layout.replicas, _replicas_link(cluster), blocks) / 2
    needed = {Pass.FORWARD: one, Pass.BACKWARD: 2 * one}
    return sum(max(needed[kind] - passes[kind] * (1 - 1 / blocks), needed[kind] / blocks) for kind in Pass)
