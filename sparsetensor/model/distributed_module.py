"""The base class of a model whose layers are spread over several ranks."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import nn

Value = TypeVar("Value")


class ParameterPlace(NamedTuple):
    """What every rank knows about one parameter of the whole model.

    Attributes:
        name: its name. For a tied parameter, this is the name that comes first in the model.
        like: a tensor on the meta device, with the parameter's shape and dtype.
        ranks: the ranks that hold a copy or a shard of it.
    """

    name: str
    like: torch.Tensor
    ranks: list[int]


class DistributedModule(nn.Module):
    """One rank's part of a model, such as a Pipeline.

    Packages that cannot import the subclass, such as `pruning` and `checkpoint`, communicate with the other
    ranks through these methods. Each method is a collective, which every rank must call.
    """

    rank: int
    # Every name of every parameter of the whole model, in the model's order.
    _places: dict[str, ParameterPlace]

    def _reduce(
        self, value: Value, combine: Callable[[Value, Value], Value], ranks: Sequence[int] | None = None
    ) -> Value:
        """Combine the values of `ranks`, by default of all ranks. Only those ranks call this."""
        raise NotImplementedError

    def _save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model to one packed file, for `sparsetensor.save`."""
        raise NotImplementedError

    def _load(self, path: str | os.PathLike[str], strict: bool) -> None:
        """Fill this rank's part from a packed file of the whole model, for `sparsetensor.load`."""
        raise NotImplementedError
