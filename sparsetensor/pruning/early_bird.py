"""`EarlyBird`: the moment in dense training at which the mask has settled."""

from collections import deque
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from ..base.arguments import check_choice, check_count, check_fraction
from ..base.formats import check_version
from ..model.distributed_module import DistributedModule
from . import channels
from .budgets import BUDGETS, Budget
from .one_shot import Mask, by_magnitude
from .weights import Selectors, prunable

_FORMAT_VERSION = 1
_ONES = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class EarlyBird:
    """Finds an Early-Bird ticket (You et al.). Call `step` once an epoch, or every so many steps.

    Args:
        score: "magnitude" prunes single weights. "batchnorm" prunes whole channels, by their scales.
        budget, include, exclude: as for `magnitude`.
        window: how many earlier masks the newest must be close to.
        tolerance: the distance below which two masks are close.
        distance: "kept" is the fraction of kept entries that were replaced. "all", the original, is the
            fraction of all entries that differ. From 95% sparsity up, that is at most 0.1 for any two masks.

    Attributes:
        distances: for each step, the new mask's distance from each earlier one in the window, oldest first.
    """

    def __init__(
        self,
        model: nn.Module,
        sparsity: float,
        *,
        score: Literal["magnitude", "batchnorm"] = "magnitude",
        budget: Budget = "global",
        window: int = 4,
        tolerance: float = 0.1,
        distance: Literal["kept", "all"] = "kept",
        include: Selectors = None,
        exclude: Selectors = None,
    ) -> None:
        check_fraction(sparsity)
        check_fraction(tolerance, "tolerance")
        check_count(window, "window")
        check_choice(score, "score", ("magnitude", "batchnorm"))
        check_choice(budget, "budget", BUDGETS)
        check_choice(distance, "distance", ("kept", "all"))
        if isinstance(model, DistributedModule):
            raise TypeError("EarlyBird does not work on a Pipeline, whose stages settle apart: use Gradual")
        self._model, self._sparsity, self._budget = model, float(sparsity), budget
        self._tolerance, self._distance, self._score = tolerance, distance, score
        if score == "batchnorm":
            self._sizes = {
                name: n.weight.numel() for name, n in channels.norms(model, include, exclude).items()
            }
        else:
            self._sizes = {name: weight.numel() for name, weight in prunable(model, include, exclude).items()}
        self._history: deque[torch.Tensor] = deque(maxlen=int(window))
        self.distances: list[list[float]] = []

    def step(self) -> Mask | None:
        """The mask of the model as it is now, if that is close to each of the previous ones, or None."""
        if self._score == "batchnorm":
            norms = {name: self._model.get_submodule(name) for name in self._sizes}
            mask = channels.kept_channels(norms, self._sparsity, self._budget)
        else:
            weights = [self._model.get_parameter(name) for name in self._sizes]
            mask = by_magnitude(dict(zip(self._sizes, weights)), self._sparsity, self._budget)
        bits = np.concatenate([np.packbits(keep.cpu().numpy()) for keep in mask.values()])
        whole = 2 * _count(bits) if self._distance == "kept" else sum(self._sizes.values())
        distances = [_count(bits ^ earlier.numpy()) / max(1, whole) for earlier in self._history]
        self._history.append(torch.from_numpy(bits))
        self.distances.append(distances)
        if len(distances) != self._history.maxlen or (max(distances) >= self._tolerance and any(distances)):
            return None
        return channels.weight_mask(self._model, mask) if self._score == "batchnorm" else mask

    def state_dict(self) -> dict[str, Any]:
        """The history, at one bit a weight and mask, for `torch.save`."""
        distances = [list(row) for row in self.distances]
        return {
            "version": _FORMAT_VERSION,
            "of": self._subject(),
            "masks": list(self._history),
            "distances": distances,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version(state, _FORMAT_VERSION, "EarlyBird")
        if state.get("of") != self._subject():
            raise ValueError("this is not the state of an EarlyBird with these layers, score and sparsity")
        length = sum((size + 7) // 8 for size in self._sizes.values())
        if any((bits.shape, bits.dtype) != ((length,), torch.uint8) for bits in state["masks"]):
            raise ValueError("this EarlyBird's stored masks are damaged")
        self.distances = [list(row) for row in state["distances"]]
        self._history = deque((bits.cpu() for bits in state["masks"]), self._history.maxlen)

    def _subject(self) -> list[Any]:
        return [self._score, self._sparsity, list(self._sizes.values())]


def _count(bits: np.ndarray) -> int:
    return int(_ONES[bits].sum(dtype=np.int64))
