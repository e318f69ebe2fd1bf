"""The base class of a model whose layers are spread over several ranks."""

import os

from torch import nn


class DistributedModule(nn.Module):
    """One rank's part of a model, such as a Pipeline.

    Packages that cannot import the subclass, such as `pruning` and `checkpoint`, communicate with the other
    ranks through these methods. Each method is a collective, which every rank must call.
    """

    def _on_any_rank(self, true_here: bool) -> bool:
        """Return whether `true_here` is true on at least one rank."""
        raise NotImplementedError

    def _with_tied_copies(self, ids: set[int]) -> set[int]:
        """Return these parameter ids, plus those of local parameters tied to any that other ranks passed."""
        raise NotImplementedError

    def _save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model to one packed file, for `sparsetensor.save`."""
        raise NotImplementedError

    def _load(self, path: str | os.PathLike[str], strict: bool) -> None:
        """Fill this rank's part from a packed file of the whole model, for `sparsetensor.load`."""
        raise NotImplementedError
