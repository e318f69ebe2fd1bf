"""The base class of a model whose layers lie on several ranks."""

import os

from torch import nn


class DistributedModule(nn.Module):
    """One rank's part of a model. Its ranks save and load the whole of it together."""

    def _on_any_rank(self, true_here: bool) -> bool:
        raise NotImplementedError

    def _save(self, path: str | os.PathLike[str]) -> None:
        raise NotImplementedError

    def _load(self, path: str | os.PathLike[str], strict: bool) -> None:
        raise NotImplementedError
