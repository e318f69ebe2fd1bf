"""Finding the layouts in which a job fits into memory, and sorting them by predicted step time."""

from .costs import Plan, predict
from .jobs import Cluster, Job, Layout, Transport
from .stages import fits, memory, stages_of


def possible_layouts(job: Job, cluster: Cluster) -> list[Layout]:
    """Return every layout of all the GPUs that the library can run, the simplest first.

    Tensor parallelism stays inside a machine. Tensor parallelism and FSDP2 both need torchrun.
    """
    can_shard = cluster.transport is Transport.NCCL
    in_a_node = min(cluster.gpus, cluster.gpus_per_node) if can_shard else 1
    layouts = []
    for shards in _divisors(in_a_node, in_a_node):
        if job.model.heads % shards == 0 and cluster.gpus % shards == 0:
            rest = cluster.gpus // shards
            grids = [
                Layout(stages, rest // stages, shards) for stages in _divisors(rest, len(job.model.blocks))
            ]
            layouts += grids + [Layout(1, rest, shards, fsdp=True)] * (can_shard and rest > 1)
    return layouts


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0]


def best_plans(job: Job, cluster: Cluster, layouts: list[Layout]) -> list[Plan]:
    """Predict the layouts that fit, the fastest first. If none fits, predict the one that comes closest."""
    stages = {count: stages_of(job, count) for count in {layout.stages for layout in layouts}}
    needs = {layout: memory(job, stages[layout.stages], layout) for layout in layouts}
    fitting = [layout for layout in layouts if fits(cluster, needs[layout])]
    chosen = fitting or [min(layouts, key=needs.__getitem__)]
    return sorted((predict(job, cluster, layout) for layout in chosen), key=lambda plan: plan.step)
