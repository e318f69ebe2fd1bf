"""`EarlyBird`: detecting the point in dense training at which the pruning mask stops changing."""

from collections import deque
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from ..base import migrations
from ..base.arguments import check_choice, check_count, check_fraction
from ..base.formats import check_version
from ..model.distributed_module import DistributedModule
from . import channels
from .budgets import BUDGETS, Budget, Quota
from .from_scores import Mask, clear_already_pruned, mask_by_scores
from .selection import check_no_nan
from .weights import Selectors, prunable_weights, reusable, selected_parameters
from .wrong_callback import ExplainsWrongCallback

# Version 2 has averaged scores. A history without them is stored as version 1.
_PLAIN_VERSION, _AVERAGED_VERSION = 1, 2
_SET_BITS_IN_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class EarlyBird(ExplainsWrongCallback):
    """Watches dense training, and returns a mask once the mask stops changing: an Early-Bird ticket.

    The method is You et al.'s. Call `step` once an epoch, or every so many optimizer steps.

    Args:
        model: the model that is training. It is not changed.
        sparsity: the fraction of weights, or of channels, to prune.
        score: "magnitude" prunes single weights. "batchnorm" prunes whole channels, by their scales.
        budget: how layers share the kept weights, as for `magnitude`.
        window: how many earlier masks the newest must be close to.
        tolerance: the distance below which two masks are close.
        distance: "kept" is the fraction of kept entries that were replaced. "all", as in the paper, is the
            fraction of all entries that differ, which is at most 0.1 for any two masks from 95% sparsity up.
        average: the decay of an exponential moving average of the scores, or 0 for no averaging. With 0.8, a
            mask settles even while the learning rate is high. Averaging costs a float32 per weight.
        include: the parameters to prune, as for `magnitude`.
        exclude: the parameters to leave alone, as for `magnitude`.

    Attributes:
        distances: for each step, the new mask's distance from each earlier one in the window, oldest first.

    Raises:
        TypeError: the model is a Pipeline.

    Example:
        >>> model = nn.Linear(10, 10)
        >>> bird = st.pruning.EarlyBird(model, 0.8, window=2)
        >>> while (mask := bird.step()) is None:
        ...     pass  # Train for an epoch here.
        >>> st.sparsify(model, mask).weight.nnz
        20
    """

    _callback_advice = (
        "EarlyBird is not a trainer callback: call its step() from a callback of your own, once an epoch"
    )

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
        average: float = 0.0,
        include: Selectors = None,
        exclude: Selectors = None,
    ) -> None:
        check_fraction(sparsity)
        check_fraction(tolerance, "tolerance")
        check_fraction(average, "average")
        if average == 1:
            raise ValueError("average must be below 1, or the scores would never change")
        check_count(window, "window")
        check_choice(score, "score", ("magnitude", "batchnorm"))
        check_choice(budget, "budget", BUDGETS)
        check_choice(distance, "distance", ("kept", "all"))
        if isinstance(model, DistributedModule):
            raise TypeError("EarlyBird does not work on a Pipeline, which has a mask per stage: use Gradual")
        self._model, self._sparsity, self._budget = model, float(sparsity), budget
        self._tolerance, self._distance, self._score = tolerance, distance, score
        self._average = float(average)
        select = channels.selected_scales if score == "batchnorm" else prunable_weights
        include, exclude = reusable(include), reusable(exclude)
        self._sizes = {name: tensor.numel() for name, tensor in select(model, include, exclude).items()}
        # Old checkpoints also cover gains and position tables, so `load_state_dict` accepts that list too.
        selected = selected_parameters(model, include, exclude)
        self._averages: dict[str, torch.Tensor] = {}
        self._earlier_sizes: dict[str, int] | None = {
            name: tensor.numel() for name, tensor in selected.items() if tensor.dim() >= 2
        }
        self._history: deque[torch.Tensor] = deque(maxlen=int(window))
        self.distances: list[list[float]] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.early_bird_attributes(state))

    def step(self) -> Mask | None:
        """Compute the mask of the model as it is now, and compare it with those of the last `window` calls.

        Returns:
            The mask, for `sparsify`, if it is close to all of those earlier masks. Otherwise None.
        """
        quota = Quota(self._sparsity, self._budget)
        if self._score == "batchnorm":
            scales = {name: self._model.get_submodule(name).get_parameter("weight") for name in self._sizes}
            mask = channels.kept_channels(self._averaged(scales), quota)
        else:
            weights = {name: self._model.get_parameter(name) for name in self._sizes}
            mask = mask_by_scores(weights, self._averaged(weights).__getitem__, quota)
        bits = np.concatenate([np.packbits(keep.cpu().numpy()) for keep in mask.values()])
        # Replacing one kept entry flips two bits.
        most_flips = 2 * _count_set(bits) if self._distance == "kept" else sum(self._sizes.values())
        distances = [_count_set(bits ^ earlier.numpy()) / max(1, most_flips) for earlier in self._history]
        self._history.append(torch.from_numpy(bits))
        self.distances.append(distances)
        # Equal masks are close even under a tolerance of zero.
        if len(distances) != self._history.maxlen or (max(distances) >= self._tolerance and any(distances)):
            return None
        mask = channels.parameter_masks(self._model, mask) if self._score == "batchnorm" else mask
        return clear_already_pruned({name: self._model.get_parameter(name) for name in mask}, mask)

    @torch.no_grad()
    def _averaged(self, weights: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        """Return the scores: the weights themselves, or the updated moving averages of their magnitudes."""
        if not self._average:
            return weights
        for name, weight in weights.items():
            check_no_nan(weight, f"parameter {name!r}")
        averages = self._averages
        for name, weight in weights.items():
            size = weight.to_dense().abs().float()
            averages[name] = (
                size.lerp_(averages[name].to(size.device), self._average) if name in averages else size
            )
        return averages

    def state_dict(self) -> dict[str, Any]:
        """Return the distances, the window's masks (a bit per weight) and any averages, for `torch.save`."""
        state = {
            "version": _PLAIN_VERSION,
            "of": self._settings(self._sizes),
            "masks": list(self._history),
            "distances": [list(row) for row in self.distances],
        }
        if self._averages:
            state.update(
                version=_AVERAGED_VERSION, averages=[scores.cpu() for scores in self._averages.values()]
            )
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a stored history.

        Args:
            state: what `state_dict` returned.

        Raises:
            ValueError: it is damaged, or was made with other layers, another score or another sparsity.
        """
        check_version(state, _AVERAGED_VERSION, "EarlyBird")
        is_plain = state["version"] == _PLAIN_VERSION
        if not (is_plain or self._average):
            raise ValueError("this state has averaged scores: make the EarlyBird with the same `average`")
        choices = self._sizes, self._earlier_sizes or self._sizes
        sizes = next((sizes for sizes in choices if state.get("of") == self._settings(sizes)), None)
        if sizes is None:
            raise ValueError("this is not the state of an EarlyBird with these layers, score and sparsity")
        length = sum((size + 7) // 8 for size in sizes.values())
        if any((bits.shape, bits.dtype) != ((length,), torch.uint8) for bits in state["masks"]):
            raise ValueError("this EarlyBird's stored masks are damaged")
        averages = [] if is_plain else state["averages"]
        if not is_plain and [scores.numel() for scores in averages] != list(sizes.values()):
            raise ValueError("this EarlyBird's stored averages are damaged")
        self._averages = dict(zip(sizes, averages))
        self._sizes, self.distances = sizes, [list(row) for row in state["distances"]]
        self._history = deque((bits.cpu() for bits in state["masks"]), self._history.maxlen)

    def _settings(self, sizes: dict[str, int]) -> list[object]:
        """Return what a stored history must have in common with this object, to be comparable."""
        return [self._score, self._sparsity, list(sizes.values())]


def _count_set(bits: np.ndarray) -> int:
    return int(_SET_BITS_IN_BYTE[bits].sum(dtype=np.int64))
