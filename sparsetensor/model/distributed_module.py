"""The base class of a model whose layers lie on several ranks."""

import os

from torch import nn


class DistributedModule(nn.Module):
    """One rank's part of a model, such as a Pipeline.

    Code in the layers below a subclass reaches the other ranks through these methods. Every rank must call
    each of them together.
    """

    def _on_any_rank(self, true_here: bool) -> bool:
        """Return whether `true_here` is true on at least one rank."""
        raise NotImplementedError

    def _with_tied_copies(self, ids: set[int]) -> set[int]:
        """Add to the ids of some parameters those of this rank's copies of what the other ranks name."""
        raise NotImplementedError

    def _save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model to one packed file, for `sparsetensor.save`."""
        raise NotImplementedError

    def _load(self, path: str | os.PathLike[str], strict: bool) -> None:
        """Fill this rank's part from a packed file of the whole model, for `sparsetensor.load`."""
        raise NotImplementedError
