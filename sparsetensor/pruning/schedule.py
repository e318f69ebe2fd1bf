"""The base of `Gradual` and `RigL`, which change a packed model's masks as it trains."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ..base.arguments import check_count
from ..base.formats import check_version
from ..model.convert import check_optimizer
from ..model.swapping import make_packed
from ..tensor import SparseTensor, raw
from ..tensor.guards.resuming import check_state_can_be_repacked, convert_state
from ..tensor.pattern import Pattern
from ..tensor.subclass import repack
from .wrong_callback import ExplainsWrongCallback

_FORMAT_VERSION = 1


class Schedule(ExplainsWrongCallback):
    """A pruner that counts optimizer steps, and updates the masks of the named parameters at some of them.

    The step count is its only state, since the model holds the masks. Steps are numbered from 1.
    """

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        self._model, self._names, self._steps = model, list(names), 0

    @property
    def steps(self) -> int:
        """The number of times that `step` has been called."""
        return self._steps

    def step(self, *optimizers: torch.optim.Optimizer) -> bool:
        """Count one optimizer step, and update the masks if that is due. Call it after `optimizer.step()`.

        Args:
            *optimizers: every optimizer that trains the pruned weights. Their state follows the new masks.

        Returns:
            Whether this was an update step.

        Raises:
            ValueError: the optimizers train another model, or a weight is NaN. Nothing has changed.
        """
        if not optimizers or any(optimizer is None for optimizer in optimizers):
            raise TypeError("pass the optimizer, whose state must follow the masks: pruner.step(optimizer)")
        due = self._is_due(self._steps + 1)
        if due or self._steps == 0:
            self._check_optimizers(optimizers)
        if due:
            with torch.inference_mode(mode=False), torch.no_grad():
                self._update_masks(self._steps + 1, optimizers)
        self._continue_from(self._steps + 1)
        return due

    def state_dict(self) -> dict[str, Any]:
        """Return the step count, to be saved beside the model's and the optimizer's state."""
        return {"version": _FORMAT_VERSION, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a stored step count. Load the model's and the optimizer's state first.

        Args:
            state: what `state_dict` returned.

        Raises:
            ValueError: it is not a pruner's state, or a newer release wrote it.
        """
        check_version(state, _FORMAT_VERSION, type(self).__name__)
        check_count(state.get("steps"), "the stored step count", least=0)
        self._continue_from(state["steps"])

    def _check_optimizers(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        for optimizer in optimizers:
            if isinstance(optimizer, list | tuple):
                raise TypeError("pass several optimizers as several arguments: pruner.step(*optimizers)")
            check_optimizer(optimizer)
            check_state_can_be_repacked(
                optimizer, ((name, self._model.get_parameter(name)) for name in self._names)
            )
        trained = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
        if trained.isdisjoint(map(id, self._model.parameters())):
            raise ValueError(
                "the optimizer trains no parameter of the pruner's model: make the pruner from the very "
                "model that is trained"
            )

    # What each subclass defines.

    def _is_due(self, step: int) -> bool:
        """Return whether the masks are updated after this step."""
        raise NotImplementedError

    def _update_masks(self, step: int, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Give the weights, and the optimizers' state, the masks that they have after this step."""
        raise NotImplementedError

    # The trainer callbacks in `sparsetensor.integrations` use the methods below, and `_model` and `_names`.
    # Users do not need them, hence the underscores.

    def _continue_from(self, steps: int) -> None:
        """Set the step count, and prepare the current weights for the next step."""
        self._steps = steps

    def _pause(self) -> None:
        """Undo the preparation for the next step, since none is coming. `_continue_from` prepares again."""

    def _warn_if_unfinished(self, steps: float, event: str = "training ends") -> None:
        """Warn if the model lacks its final sparsity after this many steps. `event` opens the message."""

    def _has_pruned(self) -> bool:
        """Return whether the steps so far have pruned any weight."""
        return True

    def _packed_weights(self) -> dict[str, SparseTensor]:
        """Return the parameters whose masks this pruner changes, by name."""
        weights: dict[str, SparseTensor] = {}
        for name in self._names:
            if not isinstance(weight := self._model.get_parameter(name), SparseTensor):
                raise RuntimeError(f"parameter {name!r} is no longer packed, so its mask cannot be changed")
            weights[name] = weight
        return weights


def check_schedule(pruner: object) -> None:
    if not isinstance(pruner, Schedule):
        raise TypeError(f"the pruner must be a sparsetensor.pruning.Gradual or RigL, not {pruner!r}")


def apply_pattern(
    name: str, weight: SparseTensor, pattern: Pattern, optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    """Change the mask of a packed parameter, and of the optimizers' state for that parameter.

    Entries that both masks keep retain their values and their state. Newly kept entries start at zero.
    """
    if pattern is not raw.pattern(weight):
        convert = partial(repack, pattern=pattern, stride=weight.stride())
        make_packed(name, weight, convert(weight))
        for optimizer in optimizers:
            convert_state(optimizer, weight, convert)
