"""What methods share that change a packed model's masks as it trains."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ..base.arguments import check_count
from ..base.formats import check_version
from ..model.convert import check_optimizer, sparsify
from ..model.swapping import make_packed
from ..tensor import SparseTensor
from ..tensor.interop.resuming import convert_state
from ..tensor.packing import pack
from ..tensor.pattern import Pattern

_FORMAT_VERSION = 1


class Schedule:
    """The step count is all of its state: the masks are the model's."""

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        self._model, self._names, self._steps = model, list(names), 0

    @property
    def steps(self) -> int:
        """How often `step` has been called."""
        return self._steps

    def step(self, *optimizers: torch.optim.Optimizer) -> bool:
        """Call it after each `optimizer.step()`, with the optimizer. True if this was an update step."""
        if not optimizers or any(optimizer is None for optimizer in optimizers):
            raise TypeError("pass the optimizer, whose state must follow the masks: pruner.step(optimizer)")
        due = self._is_due(self._steps + 1)
        if due or self._steps == 0:
            self._check_optimizers(optimizers)
        if due:
            with torch.inference_mode(False), torch.no_grad():
                self._update(self._steps + 1, optimizers)
        self._go_to(self._steps + 1)
        return due

    def state_dict(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version(state, _FORMAT_VERSION, type(self).__name__)
        check_count(state.get("steps"), "the stored step count", 0)
        self._go_to(state["steps"])

    def _check_optimizers(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        for optimizer in optimizers:
            if isinstance(optimizer, list | tuple):
                raise TypeError("pass several optimizers as several arguments: pruner.step(*optimizers)")
            check_optimizer(optimizer)
        trained = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
        if trained.isdisjoint(map(id, self._model.parameters())):
            raise ValueError(
                "the optimizer trains no parameter of the pruner's model: make the pruner from the very "
                "model that is trained"
            )

    def _note_length(self, steps: float, what: str = "training ends") -> None:
        """A trainer's model will be the one after so many steps."""

    def _go_to(self, steps: int) -> None:
        self._steps = steps

    def _pause(self) -> None:
        """No step is coming. `_go_to` makes ready for one again."""

    def _is_due(self, step: int) -> bool:
        raise NotImplementedError

    def _update(self, step: int, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        raise NotImplementedError

    def _has_pruned(self) -> bool:
        return True

    def _weights(self) -> dict[str, SparseTensor]:
        weights: dict[str, SparseTensor] = {}
        for name in self._names:
            if not isinstance(weight := self._model.get_parameter(name), SparseTensor):
                raise RuntimeError(f"parameter {name!r} is no longer packed, so its mask cannot be changed")
            weights[name] = weight
        return weights


def check_schedule(pruner: Any) -> None:
    if not isinstance(pruner, Schedule):
        raise TypeError(f"the pruner must be a sparsetensor.pruning.Gradual or RigL, not {pruner!r}")


def pack_whole(model: nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    """With nothing pruned yet. Once DDP holds a parameter, its mask can change but its type cannot."""
    plain = {name: weight for name, weight in weights.items() if not isinstance(weight, SparseTensor)}
    if plain:
        sparsify(model, {name: torch.tensor(True).expand(weight.shape) for name, weight in plain.items()})


def change(
    name: str, weight: SparseTensor, pattern: Pattern, optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    """Survivors keep their values and their state. The others start at zero."""
    if pattern is not weight._packed.pattern:
        repack = partial(pack, pattern=pattern, stride=weight.stride())
        make_packed(name, weight, repack(weight))
        for optimizer in optimizers:
            convert_state(optimizer, weight, repack)
