"""The base of `Gradual`, `RigL` and `EarlyBird`, which change a model's masks as it trains."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ..base.arguments import check_count
from ..base.formats import check_version
from ..model import sharded
from ..model.convert import check_optimizer, sparsify
from ..model.weight import Weight
from .model_weights import ModelWeights
from .wrong_callback import ExplainsWrongCallback

Optimizers = Sequence[torch.optim.Optimizer]


class Schedule(ExplainsWrongCallback):
    """A pruner that counts optimizer steps, and updates the masks of the named weights at some of them.

    The model holds the masks, so the pruner's own state is small. Steps are numbered from 1.
    """

    # Version 1 holds only the step count. Version 2 adds the schedule and the metrics.
    _FORMAT_VERSION = 2
    _every: int | None
    # These defaults serve pruners that an earlier release pickled.
    _steps = 0
    _mask_change = 0.0
    _sparsities: dict[str, float] | None = None

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        self._model, self._names = model, list(names)
        self._measure(self._weights())

    @property
    def steps(self) -> int:
        """The number of times that `step` has been called."""
        return self._steps

    def step(self, *optimizers: torch.optim.Optimizer) -> bool:
        """Count one optimizer step, and update the masks if that is due.

        Call it after `optimizer.step()`, on every rank.

        Args:
            *optimizers: every optimizer that trains the pruned weights. Their state follows the new masks.

        Returns:
            Whether the masks were updated.

        Raises:
            ValueError: the optimizers train another model, or a weight is NaN. Nothing has changed.
        """
        if not optimizers or any(optimizer is None for optimizer in optimizers):
            raise TypeError("pass the optimizer, whose state must follow the masks: pruner.step(optimizer)")
        due, updated = self._is_due(self._steps + 1), False
        if due or self._steps == 0:
            self._check_optimizers(weights := self._weights(), optimizers)
        if due:
            with torch.inference_mode(mode=False), torch.no_grad():
                weights.check_no_nan()
                updated = self._update_masks(weights, self._steps + 1, optimizers)
            self._measure(weights)
        self._continue_from(self._steps + 1)
        return updated

    def parameters(self) -> list[torch.Tensor]:
        """Return this rank's parameters whose masks the pruner changes, as for an optimizer's group."""
        weights = ModelWeights(self._model, self._prunable_names())
        return [weight.parameter for weight in weights.own.values()]

    def metrics(self) -> dict[str, float]:
        """Return numbers for a logger. They describe the whole model, and any rank may call this alone.

        Returns:
            A flat dict. "sparsity" is the pruned fraction of the pruner's weights, and "sparsity/NAME" is
            that of each weight. "mask_change" is the fraction of the kept weights that the last update
            dropped. For `EarlyBird`, it is the largest distance between the newest mask and the earlier
            masks in its window.
        """
        return (self._sparsities or self._measure(self._weights())) | {"mask_change": self._mask_change}

    def state_dict(self) -> dict[str, Any]:
        """Return the step count and the schedule, to save beside the model's and the optimizer's state."""
        return {
            "version": self._FORMAT_VERSION,
            "steps": self._steps,
            "schedule": self._settings(),
            "mask_change": self._mask_change,
        }

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        """Continue a stored run. Call it on every rank, after loading the model's and the optimizer's state.

        Args:
            state: what `state_dict` returned.
            strict: whether the state of another schedule is refused. If it is not, this pruner's schedule
                continues from the stored step count.

        Raises:
            ValueError: it is not a pruner's state, its run had another schedule, or a newer release wrote it.
        """
        self._check_state(state, strict=strict)
        self._mask_change = float(state.get("mask_change", 0))
        self._measure(self._weights())
        self._continue_from(state["steps"])

    def _measure(self, weights: ModelWeights) -> dict[str, float]:
        """Find the sparsities that `metrics` reports, and return them. This is a collective."""
        sizes = {name: shape.numel() for name, shape in weights.shapes.items()}
        pruned = {name: sizes[name] - kept for name, kept in weights.kept_counts().items()}
        self._sparsities = {"sparsity": sum(pruned.values()) / max(1, sum(sizes.values()))}
        self._sparsities |= {f"sparsity/{name}": pruned[name] / max(1, sizes[name]) for name in sizes}
        return self._sparsities

    def _check_state(self, state: dict[str, Any], *, strict: bool) -> None:
        check_version(state, self._FORMAT_VERSION, type(self).__name__)
        check_count(state.get("steps"), "the stored step count", least=0)
        stored, own = state.get("schedule", self._settings()), self._settings()
        for key, value in own.items():
            if strict and stored.get(key) != value:
                raise ValueError(
                    f"the checkpoint comes from another schedule: its {key} is {stored.get(key)!r}, and this "
                    f"pruner's is {value!r}. Make the pruner with the checkpoint's arguments. To change the "
                    "schedule on purpose, pass strict=False to load_state_dict, or to the PruningCallback"
                )

    def _check_optimizers(self, weights: ModelWeights, optimizers: Optimizers) -> None:
        for optimizer in optimizers:
            if isinstance(optimizer, list | tuple):
                raise TypeError("pass several optimizers as several arguments: pruner.step(*optimizers)")
            check_optimizer(optimizer)
        for weight in weights.own.values():
            if not (weight.is_packed or sharded.is_shard(weight.parameter)):
                raise RuntimeError(
                    f"parameter {weight.name!r} is no longer packed, so its mask cannot be changed"
                )
            weight.check_can_change(optimizers)
        trained = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
        if trained.isdisjoint(map(id, self._model.parameters())):
            raise ValueError(
                "the optimizer trains no parameter of the pruner's model: make the pruner from the very "
                "model that is trained"
            )

    def _weights(self) -> ModelWeights:
        """Find the pruner's weights anew, since the model may have been sharded meanwhile."""
        return ModelWeights(self._model, self._names)

    # What each subclass defines.

    def _settings(self) -> dict[str, object]:
        """Return the arguments that a resumed run must repeat, by name."""
        return {"method": type(self).__name__, "number of weights": len(self._names)}

    def _is_due(self, step: int) -> bool:
        """Return whether `_update_masks` is called after this step."""
        raise NotImplementedError

    def _update_masks(self, weights: ModelWeights, step: int, optimizers: Optimizers) -> bool:
        """Give the weights the masks that they have after this step, and return whether that was done."""
        raise NotImplementedError

    # The trainer callbacks in `sparsetensor.integrations` use the methods below, and `_model`.
    # Users do not need them, hence the underscores.

    def _prunable_names(self) -> list[str]:
        """Return the names of the weights whose masks the pruner changes."""
        return self._names

    def _continue_from(self, steps: int) -> None:
        """Set the step count, and prepare the current weights for the next step.

        For example, `RigL` starts to observe the dense gradients if the next step will update the masks.
        """
        self._steps = steps

    def _pause(self) -> None:
        """Undo the preparation for the next step, since none is coming. `_continue_from` prepares again."""

    def _warn_if_unfinished(self, steps: float, event: str = "training ends") -> None:
        """Warn if the model lacks its final sparsity after this many steps. `event` opens the message."""

    def _has_pruned(self) -> bool:
        """Return whether the steps so far have pruned any weight."""
        return True


def check_schedule(pruner: object) -> None:
    if not isinstance(pruner, Schedule):
        raise TypeError(
            f"the pruner must be a sparsetensor.pruning.Gradual, RigL or EarlyBird, not {pruner!r}"
        )
    if pruner._every is None:
        raise ValueError(
            "a callback needs an EarlyBird with `every`, the number of steps between comparisons"
        )


def pack_unpruned(model: nn.Module, weights: Iterable[Weight]) -> None:
    """Pack the weights that are still plain, with masks that keep every entry.

    This cannot wait for the first update: a parameter that DDP holds can change its mask, but not its type. A
    sharded parameter can change its type, so it stays dense until then.
    """
    plain = [weight for weight in weights if not (weight.is_packed or sharded.is_shard(weight.parameter))]
    if plain:
        sparsify(model, {w.name: torch.ones((), dtype=torch.bool).expand(w.shape) for w in plain})
