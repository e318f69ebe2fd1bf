"""Simulating the pipeline's real schedule with durations in place of tensors, to predict a batch's time."""

import heapq
import math
from collections.abc import Sequence

from ..pipeline.schedule import Pass, Progress, default_in_flight

# The approximate number of passes to simulate. The time of a longer batch is extrapolated.
_SIMULATED_PASSES = 10_000


def makespan(
    passes: Sequence[dict[Pass, float]],
    transfers: Sequence[float],
    latency: float,
    microbatches: int,
    *,
    fixed_order: bool = False,
) -> float:
    """Return the seconds from the start of a batch until its last pass ends.

    Once the pipeline is full, each further microbatch adds the same time. So a long batch is extrapolated
    from two shorter ones.

    Args:
        passes: for each stage, the seconds of a forward and of a backward pass.
        transfers: for each link between stages, the seconds that a message occupies one direction of the
            link.
        latency: the seconds before a message starts to arrive.
        microbatches: the number of microbatches in the batch.
        fixed_order: whether the passes keep the fixed order that tensor parallelism needs.
    """
    if len(passes) == 1:
        return microbatches * sum(passes[0].values())
    window = default_in_flight(len(passes))
    short = window * max(2, _SIMULATED_PASSES // (6 * len(passes) * window))
    if microbatches <= 4 * short:
        return simulate(passes, transfers, latency, microbatches, fixed_order=fixed_order)
    # The schedule repeats every `window` microbatches. Both simulated batches therefore end at the same point
    # of a window as the real batch.
    first = short + microbatches % window
    seconds, longer = (
        simulate(passes, transfers, latency, count, fixed_order=fixed_order)
        for count in (first, first + short)
    )
    return seconds + (longer - seconds) * (microbatches - first) / short


def simulate(
    passes: Sequence[dict[Pass, float]],
    transfers: Sequence[float],
    latency: float,
    microbatches: int,
    *,
    fixed_order: bool = False,
) -> float:
    """Return the same time as `makespan`, but simulate every pass instead of extrapolating."""
    stages = len(passes)
    progress = [
        Progress.of_stage(stage, stages, microbatches, default_in_flight(stages), fixed_order=fixed_order)
        for stage in range(stages)
    ]
    arrivals: dict[tuple[int, Pass], list[float]] = {(s, kind): [] for s in range(stages) for kind in Pass}
    arrivals[0, Pass.FORWARD] = arrivals[stages - 1, Pass.BACKWARD] = [0.0] * microbatches
    free_at = [0.0] * stages
    # A heap of the times at which a stage may be able to start a pass, each with that stage.
    events = [(0.0, 0)]

    def next_arrival(stage: int, kind: Pass) -> float:
        """Return when the input of the stage's next such pass arrives, or inf if it has not been sent."""
        number = progress[stage].started if kind is Pass.FORWARD else progress[stage].finished
        return arrivals[stage, kind][number] if number < len(arrivals[stage, kind]) else math.inf

    while events:
        now, stage = heapq.heappop(events)
        ready = {kind: at for kind in progress[stage].choices() if (at := next_arrival(stage, kind)) <= now}
        if free_at[stage] > now or not ready:
            continue
        kind = min(ready, key=ready.__getitem__)
        progress[stage].take(kind)
        free_at[stage] = now + passes[stage][kind]
        heapq.heappush(events, (free_at[stage], stage))
        target = stage + 1 if kind is Pass.FORWARD else stage - 1
        if 0 <= target < stages:
            earlier = arrivals[target, kind]
            earlier.append(max([free_at[stage] + latency, *earlier[-1:]]) + transfers[min(stage, target)])
            heapq.heappush(events, (earlier[-1], target))
    return max(free_at)
