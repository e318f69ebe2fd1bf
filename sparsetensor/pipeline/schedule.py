"""The order of a stage's forward and backward passes, which is AxoNN's message-driven schedule.

A stage runs whichever pass receives its input first, up to a limit on the microbatches in flight. This module
uses no tensors and no transport, so the planner can simulate the same schedule.
"""

from dataclasses import dataclass
from enum import Enum


class Pass(Enum):
    """The two kinds of work that a stage does for a microbatch."""

    FORWARD = "forward"
    BACKWARD = "backward"


def default_in_flight(stages: int) -> int:
    """Return how many microbatches may be between their forward and backward pass, by default.

    One microbatch per stage keeps all stages busy only if no message is late. Two more absorb latency and
    jitter.
    """
    return stages + 2


@dataclass
class Progress:
    """One stage's progress through a batch.

    Forward passes run in the order of the microbatches, and so do backward passes. Gradient sums and random
    numbers therefore do not depend on the timing of messages.

    Attributes:
        count: the number of microbatches in the batch.
        in_flight: how many microbatches may be between their forward and backward pass at once.
        is_first, is_last: whether this is the first stage, and whether it is the last.
        fixed_order: whether the passes must run in a fixed order, whichever input arrives first. The
            tensor-parallel ranks of a stage need this.
        started, finished: the numbers of forward passes and of backward passes so far.
    """

    count: int
    in_flight: int
    is_first: bool
    is_last: bool
    fixed_order: bool = False
    started: int = 0
    finished: int = 0

    @staticmethod
    def of_stage(stage: int, stages: int, count: int, in_flight: int, *, fixed_order: bool) -> "Progress":
        """Start a batch on a stage. In a fixed order, each later stage has one microbatch fewer in flight."""
        ahead = max(1, in_flight - stage) if fixed_order else in_flight
        is_first, is_last = stage == 0, stage == stages - 1
        return Progress(count, ahead, is_first=is_first, is_last=is_last, fixed_order=fixed_order)

    def choices(self) -> list[Pass]:
        """Return the passes that may come next. If there are none, the batch is done.

        If there are two, the caller takes the one whose input arrives first.
        """
        can_start = self.started < min(self.count, self.finished + self.in_flight)
        can_finish = self.finished < self.started
        if self.is_last and can_finish:
            return [Pass.BACKWARD]
        if (self.is_first or self.fixed_order) and can_start:
            return [Pass.FORWARD]
        return [Pass.FORWARD] * can_start + [Pass.BACKWARD] * can_finish

    def take(self, kind: Pass) -> int:
        """Count a pass as taken, and return the number of its microbatch."""
        if kind is Pass.FORWARD:
            self.started += 1
            return self.started - 1
        self.finished += 1
        return self.finished - 1
