"""`EarlyBird`: detecting the point in dense training at which the pruning mask stops changing."""

import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import nn

from ..base import migrations
from ..base.arguments import check_choice, check_count, check_fraction
from ..base.formats import check_version
from ..errors import SparsityWarning
from ..model import sharded
from ..model.distributed_module import DistributedModule
from ..tensor.geometry import flatten_in
from ..tensor.pattern import Pattern
from . import channels
from .budgets import BUDGETS, Budget, Quota
from .from_scores import Mask, new_masks
from .mask_history import MaskHistory
from .model_weights import ModelWeights
from .schedule import Optimizers, Schedule, pack_unpruned
from .weights import Selectors, chosen_weights, reusable, selected_parameters, weights_for_training


class EarlyBird(Schedule):
    """Watches dense training until the pruning mask stops changing. That mask is an Early-Bird ticket.

    The method is You et al.'s. With `every`, this is a pruner like `Gradual`: call `step(optimizer)` after
    each optimizer step, and it prunes the model when the ticket comes. Without `every`, it only watches: call
    `step()` once an epoch, and pass the ticket that it returns to `sparsify`.

    Args:
        model: the model, which may be sharded or a pipeline. With `every` it is packed immediately, so create
            the pruner before DDP or `torch.compile` wraps it.
        sparsity: the fraction of weights, or of channels, to prune.
        every: the number of steps between two comparisons of the mask.
        start: with `every`, the step of the first comparison, which is best after the warm-up.
        score: "magnitude" prunes single weights. "batchnorm" prunes whole channels, by their scales.
        budget: how layers share the kept weights, as for `magnitude`.
        window: how many earlier masks the newest must be close to.
        tolerance: the distance below which two masks are close.
        distance: "kept" is the fraction of kept entries that were replaced. "all", as in the paper, is the
            fraction of all entries that differ, which is at most 0.1 for any two masks from 95% sparsity up.
        average: the decay of an exponential moving average of the scores, or 0 for no averaging. With 0.8, a
            mask settles even while the learning rate is high. Averaging costs a float32 per weight.
        include: the parameters to prune, as for `magnitude`. By default, all weight matrices except the
            embeddings and a language model's head. "*" prunes those too.
        exclude: the parameters to leave alone, as for `magnitude`.

    Attributes:
        distances: for each comparison, the new mask's distance from each earlier one in the window, oldest
            first.

    Example:
        >>> model = nn.Linear(10, 10)
        >>> bird = st.pruning.EarlyBird(model, 0.8, window=2)
        >>> while (mask := bird.step()) is None:
        ...     pass  # Train for an epoch here.
        >>> st.sparsify(model, mask).weight.nnz
        20
    """

    # Versions 1 and 2 hold the masks of all weights in one vector, and have no step count.
    _FORMAT_VERSION = 3

    def __init__(
        self,
        model: nn.Module,
        sparsity: float,
        *,
        every: int | None = None,
        start: int = 0,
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
        check_count(start, "start", least=0)
        if every is not None:
            check_count(every, "every")
        elif start:
            raise ValueError("start counts optimizer steps, so it needs `every`")
        self._sparsity, self._budget, self._every, self._start = float(sparsity), budget, every, start
        self._tolerance, self._distance, self._score = tolerance, distance, score
        self._history = MaskHistory(int(window), float(average))
        self._has_ticket = False
        self.distances: list[list[float]] = []
        include, exclude = reusable(include), reusable(exclude)
        if score == "batchnorm":
            _check_has_whole_channels(model)
            super().__init__(model, channels.selected_scales(model, include, exclude))
        else:
            super().__init__(model, weights_for_training(model, include, exclude).shapes)
        # Versions 1 and 2 of the state also cover the embeddings, and version 1 may cover gains.
        selected = selected_parameters(model, include, exclude)
        self._earlier_names = [[name for name, tensor in selected.items() if tensor.dim() >= 2]]
        if score == "magnitude":
            self._earlier_names.append(list(chosen_weights(model, include, exclude).shapes))
        if every is not None:
            pack_unpruned(model, ModelWeights(self._model, self._prunable_names()).own.values())

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sizes" not in state:
            vars(self).update(state)
            return
        attributes, history = migrations.early_bird_attributes(state)
        vars(self).update(attributes)
        self._history = MaskHistory(state["_history"].maxlen, state.get("_average", 0.0))
        vars(self._history).update(history)

    def step(self, *optimizers: torch.optim.Optimizer) -> Mask | bool | None:  # type: ignore[override]
        """Compare the model's mask with the last `window` masks, if that is due. Call it on every rank.

        Args:
            *optimizers: with `every`, each optimizer that trains the pruned weights. Otherwise none.

        Returns:
            With `every`, whether this call has pruned the model. Without it, the mask for `sparsify` if it is
            close to all the earlier masks, and otherwise None.
        """
        if self._every is not None:
            return super().step(*optimizers)
        if optimizers:
            raise TypeError(
                "this EarlyBird only watches, and its step takes no optimizer. For one that prunes the model "
                "itself, pass the number of steps between comparisons, as in EarlyBird(model, 0.8, every=100)"
            )
        with torch.no_grad():
            (weights := self._weights()).check_no_nan()
            self._steps += 1
            if not self._has_settled(weights):
                return None
            weights = ModelWeights(self._model, self._prunable_names())
            return {weights.own[n].name: weights.own[n].divide(keep) for n, keep in self._ticket(weights)}

    def state_dict(self) -> dict[str, Any]:
        """Return the step count, the distances, the window's masks (a bit per weight) and any averages.

        For a sharded model or a pipeline, call this on every rank. Each then gets its own part, which
        `torch.distributed.checkpoint` can save, and load on another number of ranks.
        """
        state = super().state_dict() | {"distances": [list(row) for row in self.distances]}
        weights = self._weights()
        # `torch.distributed.checkpoint` loads into a new pruner's state, which must have the checkpoint's
        # keys. So a pruner whose model has just loaded a ticket leaves the history out too.
        rounding = len(self._names) / max(1, sum(shape.numel() for shape in weights.shapes.values()))
        is_pruned = self._measure(weights)["sparsity"] >= max(self._sparsity - rounding, self._sparsity / 2)
        if self._every is not None and (self._has_ticket or is_pruned):
            return state | {"has_ticket": True}
        self._history.allocate(weights)
        return state | {"has_ticket": False, "history": self._history.state_dict()}

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        """Continue a stored run. Call it on every rank, after loading the model's state.

        Args:
            state: what `state_dict` returned.
            strict: whether the state of another schedule is refused. If it is not, this pruner's schedule
                continues from the stored step count.

        Raises:
            ValueError: it is damaged, or was made with other layers or other arguments.
        """
        check_version(state, self._FORMAT_VERSION, "EarlyBird")
        names = self._names
        if state["version"] < self._FORMAT_VERSION:
            shapes = [ModelWeights(self._model, one).shapes for one in (names, *self._earlier_names)]
            names, state = migrations.early_bird_state(
                state, self._score, self._sparsity, self._history.window, shapes
            )
        self._check_state(state, strict=strict)
        history = MaskHistory(self._history.window, self._history.decay)
        if not state["has_ticket"]:
            history.load_state_dict(state["history"], ModelWeights(self._model, names))
        super().load_state_dict(state, strict=strict)
        self._names, self._history, self._has_ticket = names, history, state["has_ticket"]
        self.distances = [list(row) for row in state["distances"]]

    def _settings(self) -> dict[str, object]:
        # `tolerance` is left out, so that a run in which no ticket comes can be resumed with a higher one.
        return super()._settings() | {
            "sparsity": self._sparsity,
            "score": self._score,
            "budget": self._budget,
            "window": self._history.window,
            "average": self._history.decay,
            "distance": self._distance,
            "every": self._every and int(self._every),
            "start": int(self._start),
        }

    def _is_due(self, step: int) -> bool:
        assert self._every is not None
        return not self._has_ticket and step >= self._start and (step - self._start) % self._every == 0

    def _has_pruned(self) -> bool:
        return self._has_ticket

    def _warn_if_unfinished(self, steps: float, event: str = "training ends") -> None:
        if 0 < steps <= self._steps and not self._has_ticket:
            warnings.warn(
                f"{event} at step {steps}, and EarlyBird has found no ticket, so the model is not pruned. "
                "Look at its `distances`, and pass a higher `tolerance`, or average=0.8",
                SparsityWarning,
                stacklevel=2,
            )

    def _update_masks(self, weights: ModelWeights, step: int, optimizers: Optimizers) -> bool:
        if not self._has_settled(weights):
            return False
        weights = ModelWeights(self._model, self._prunable_names())
        for name, keep in self._ticket(weights):
            weight = weights.own[name]
            weight.change_mask(Pattern.from_mask(flatten_in(keep, weight.stride)), weight.stride, optimizers)
        self._has_ticket, self._history = True, MaskHistory(self._history.window, self._history.decay)
        return True

    def _has_settled(self, weights: ModelWeights) -> bool:
        """Add the model's mask to the history, and return whether it is close to all the earlier masks."""
        if self._score == "batchnorm":
            _check_has_whole_channels(self._model)
        kept, flips = self._history.append(weights, Quota(self._sparsity, self._budget))
        entries = sum(shape.numel() for shape in weights.shapes.values())
        most_flips = 2 * kept if self._distance == "kept" else entries  # Replacing an entry flips two bits.
        distances = [count / max(1, most_flips) for count in flips]
        self.distances.append(distances)
        self._mask_change = max(distances, default=0.0)
        # Equal masks are close even under a tolerance of zero.
        return len(distances) == self._history.window and (
            max(distances) < self._tolerance or not any(distances)
        )

    def _prunable_names(self) -> list[str]:
        if self._score != "batchnorm":
            return self._names
        # A channel is more than the scale by which it is ranked.
        kept = {name: torch.ones(shape, dtype=torch.bool) for name, shape in self._weights().shapes.items()}
        return list(channels.parameter_masks(self._model, kept))

    def _ticket(self, weights: ModelWeights) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the name and the newest mask of each of the weights to prune."""
        if self._score != "batchnorm":
            return new_masks(weights, lambda name, _: self._history.newest(name, weights.own[name]))
        kept = {name: self._history.newest(name, scale) for name, scale in self._weights().own.items()}
        masks = channels.parameter_masks(self._model, kept)
        return new_masks(weights, lambda name, _: masks[name])


def _check_has_whole_channels(model: nn.Module) -> None:
    if isinstance(model, DistributedModule) or sharded.has_shards(model):
        raise ValueError(
            "score='batchnorm' traces the whole model to find each channel's filter, so it does not work on "
            "a sharded model or a pipeline: use score='magnitude', or find the ticket first"
        )
