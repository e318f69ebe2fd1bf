"""`ModelWeights`: the weights that a method prunes, and sums over them, wherever they are held."""

import operator
from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist
from torch import nn

from ..model import sharded
from ..model.distributed_module import DistributedModule
from .selection import has_nan


class ModelWeights:
    """Some of a model's weights, in the model's order. A sharded or pipelined model is treated as a whole.

    Args:
        model: the model, or this rank's part of it.
        names: the weights, as `whole_model_names` returns them.

    Attributes:
        shapes: the shape of each weight, including those that other stages of a pipeline hold.
        dtypes: the dtypes that occur among them.
        own: the weights that this rank holds, whole or in part. A weight that is tied to one on an earlier
            stage is listed under that one's name.
    """

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        self._pipeline = model if isinstance(model, DistributedModule) else None
        weights = sharded.weights_by_id(model)
        if self._pipeline is None:
            self.own = {name: weights[id(model.get_parameter(name))] for name in names}
            self.shapes = {name: weight.shape for name, weight in self.own.items()}
            self.dtypes = {weight.parameter.dtype for weight in self.own.values()}
            return
        places = self._pipeline._places
        here = {places[weight.name].name: weight for weight in weights.values()}
        self.shapes = {name: places[name].like.shape for name in names}
        self.own = {name: here[name] for name in self.shapes if name in here}
        self.dtypes = {places[name].like.dtype for name in self.shapes}

    @property
    def are_distributed(self) -> bool:
        """Whether the ranks hold different parts of the weights."""
        return self._pipeline is not None or any(sharded.is_shard(w.parameter) for w in self.own.values())

    def total(self, size: tuple[int, ...], count: Callable[[str, torch.Tensor], object]) -> torch.Tensor:
        """Add up counts over the whole model, in which each entry counts once. This is a collective.

        Args:
            size: the shape of the result, which holds integers on the CPU.
            count: takes a weight's name and a tensor of that shape. It adds the counts for this rank's part
                of the weight to the tensor.
        """
        total = torch.zeros(size, dtype=torch.int64, device="cpu")
        by_groups: dict[tuple[object, ...], list[str]] = {}
        for name, weight in self.own.items():
            by_groups.setdefault((self._reporting_rank(name), *weight.groups), []).append(name)
        for (reporting_rank, *_), names in by_groups.items():
            first, counts = self.own[names[0]], torch.zeros_like(total)
            for name in names:
                count(name, counts)
            for group in first.groups:
                dist.all_reduce(counts := counts.to(first.device), group=group)
            if self._pipeline is None or self._pipeline.rank == reporting_rank:
                total += counts.cpu()
        return total if self._pipeline is None else self._pipeline._reduce(total, operator.add)

    def totals_by_name(self, count: Callable[[str], Iterable[int]], length: int) -> dict[str, list[int]]:
        """Like `total`, but keep the weights apart. `count` returns `length` counts for one weight."""
        rows = {name: row for row, name in enumerate(self.shapes)}

        def add(name: str, counts: torch.Tensor) -> None:
            counts[rows[name]] = torch.tensor(list(count(name)), device="cpu")

        return dict(zip(rows, self.total((len(rows), length), add).tolist()))

    def kept_counts(self) -> dict[str, int]:
        """Return how many entries each weight keeps. This is a collective."""
        totals = self.totals_by_name(lambda name: [len(self.own[name].own_values())], length=1)
        return {name: count for name, (count,) in totals.items()}

    def check_no_nan(self) -> None:
        """Raise on every rank if any weight holds NaN. This is a collective."""
        found = self.totals_by_name(lambda name: [has_nan(self.own[name].own_values())], length=1)
        for name, (count,) in found.items():
            if count:
                raise ValueError(f"parameter {name!r} holds NaN, so its weights cannot be ranked")

    def sum_over_copies(
        self, name: str, tensor: torch.Tensor, group: "dist.ProcessGroup | None"
    ) -> torch.Tensor:
        """Sum a tensor over the ranks that hold the weight: those of a pipeline, or else those of `group`."""
        if self._pipeline is not None:
            return self._pipeline._reduce(
                tensor, _add_on_first_device, self._pipeline._places[name].ranks
            ).to(tensor.device)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(tensor, group=group)
        return tensor

    def _reporting_rank(self, name: str) -> int | None:
        """Return the one rank, of all that hold a weight in a pipeline, that reports the weight's counts."""
        return None if self._pipeline is None else self._pipeline._places[name].ranks[0]


def _add_on_first_device(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    return ours.add_(theirs.to(ours.device))


def whole_model_names(model: nn.Module, own: Mapping[str, object]) -> list[str]:
    """Return the names that any rank has passed, in the model's order. This is a collective."""
    if not isinstance(model, DistributedModule):
        return list(own)
    names = [model._places[name].name for name in own]
    chosen = set[str]().union(model._reduce(names, operator.add))
    return [name for name in model._places if name in chosen]
