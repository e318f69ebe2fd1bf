"""`Gradual` and `RigL` under Hugging Face's Trainer."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from ...pruning import Gradual, RigL
from ...pruning.schedule import change, check_schedule
from ...tensor import SparseTensor
from ...tensor.pattern import Pattern

__all__ = ["PruningCallback"]


class PruningCallback(TrainerCallback):
    """`Trainer(model, ..., callbacks=[PruningCallback(st.pruning.Gradual(model, 0.9, end=1000))])`

    The pruner counts optimizer steps, and resumes from any of the run's checkpoints.
    """

    def __init__(self, pruner: Gradual | RigL) -> None:
        check_schedule(pruner)
        self.pruner = pruner
        self._widened = _Widening(pruner._names)
        pruner._model.register_load_state_dict_pre_hook(partial(_Widening.before_load, self._widened))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.pruner._note_length(state.max_steps)
        self.pruner._go_to(state.global_step)
        self._narrow(kwargs["optimizer"])

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.pruner.step(kwargs["optimizer"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._narrow(kwargs["optimizer"])  # After load_best_model_at_end.
        self.pruner._pause()
        if args.load_best_model_at_end and state.best_global_step:
            self.pruner._note_length(state.best_global_step, "load_best_model_at_end has loaded the model")

    @torch.no_grad()
    def _narrow(self, optimizer: torch.optim.Optimizer) -> None:
        """Where no optimizer state has brought the checkpoint's mask, its zeros are the mask."""
        for name, weight in self.pruner._weights().items():
            if name in self._widened.names and weight._packed.pattern.full and self.pruner._has_pruned():
                change(name, weight, Pattern.from_mask(weight._packed.kept != 0), [optimizer])
        self._widened.names.clear()
        self.pruner._go_to(self.pruner.steps)


class _Widening:
    """Trainer stores weights dense, and loads them before any callback hears of it. They would be cut to the
    mask that the model has now, so that is lifted. The optimizer's state then brings the checkpoint's own."""

    def __init__(self, managed: list[str]) -> None:
        self._managed, self.names = managed, set[str]()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Widening, ([],)  # A copy of the model is not being pruned.

    @torch.no_grad()
    def before_load(self, model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        managed = {id(model.get_parameter(name)): name for name in self._managed}
        for key, weight in model.named_parameters(remove_duplicate=False):
            stored = state.get(prefix + key)
            if id(weight) in managed and isinstance(weight, SparseTensor) and type(stored) is torch.Tensor:
                self.names.add(managed[id(weight)])
                change(managed[id(weight)], weight, Pattern.all_kept(weight.numel(), weight.device), [])
