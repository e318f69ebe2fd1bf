"""The options of a pipeline, checked once and then passed to its parts as one object."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from ..base.arguments import check_count
from .batches import LossWeight


@dataclass(frozen=True, kw_only=True)
class PipelineOptions:
    """The arguments of `Pipeline`, with their defaults filled in. Its docstring describes each of them.

    `device` is this rank's device, or None to leave the layers where they are. Arguments that depend on the
    layers, such as the names in `split` and `ties`, are validated when the stage is assembled.
    """

    stages: int
    microbatches: int
    in_flight: int
    split: Sequence[int | str] | None
    costs: Sequence[float] | None
    ties: Iterable[Sequence[str]]
    device: torch.device | None
    checkpoint: bool
    per_replica: bool
    loss_weight: LossWeight

    def __post_init__(self) -> None:
        check_count(self.microbatches, "microbatches")
        check_count(self.in_flight, "in_flight")
        if self.split is not None and self.costs is not None:
            raise ValueError("pass split or costs, not both")

    def shared_facts(self) -> dict[str, object]:
        """Return the options that must be equal on all ranks, by name."""
        return {
            "stages": self.stages,
            "microbatches": self.microbatches,
            "in_flight": self.in_flight,
            "per_replica": self.per_replica,
        }
