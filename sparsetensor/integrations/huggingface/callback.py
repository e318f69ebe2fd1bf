"""A callback that runs the `Gradual` and `RigL` pruners under Hugging Face's Trainer."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...pruning import Gradual, RigL
from ...pruning.schedule import apply_pattern, check_schedule
from ...pruning.wrong_callback import ExplainsWrongCallback
from ...tensor import SparseTensor, raw
from ...tensor.pattern import Pattern

__all__ = ["PruningCallback"]


class PruningCallback(TrainerCallback, ExplainsWrongCallback):
    """Steps a pruner under Hugging Face's Trainer, after each optimizer step.

    A run can resume from any of its checkpoints, and gets back the masks that it had at that step.

    Args:
        pruner: a `Gradual` or `RigL`, made from the model that is trained.

    Example:
        >>> callback = PruningCallback(st.pruning.Gradual(model, 0.9, end=1000))  # doctest: +SKIP
        >>> Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()  # doctest: +SKIP
    """

    def __init__(self, pruner: Gradual | RigL) -> None:
        check_schedule(pruner)
        self.pruner = pruner
        self._widened = _Widening(pruner._names)
        pruner._model.register_load_state_dict_pre_hook(partial(_Widening.before_load, self._widened))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Warn if the run is too short for the pruner, and move the pruner to the run's first step."""
        self.pruner._warn_if_unfinished(state.max_steps)
        self.pruner._continue_from(state.global_step)
        self._restore_masks(kwargs["optimizer"])

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Step the pruner."""
        self.pruner.step(kwargs["optimizer"])

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Restore the masks, in case `load_best_model_at_end` has loaded weights, and pause the pruner."""
        self._restore_masks(kwargs["optimizer"])
        self.pruner._pause()
        if args.load_best_model_at_end and state.best_global_step:
            event = "load_best_model_at_end has loaded the model"
            self.pruner._warn_if_unfinished(state.best_global_step, event)

    @torch.no_grad()
    def _restore_masks(self, optimizer: torch.optim.Optimizer) -> None:
        """Prune the zeros of each widened weight, unless the optimizer state has restored its mask."""
        for name, weight in self.pruner._packed_weights().items():
            if name in self._widened.names and raw.pattern(weight).full and self.pruner._has_pruned():
                apply_pattern(name, weight, Pattern.from_mask(raw.kept(weight) != 0), [optimizer])
        self._widened.names.clear()
        self.pruner._continue_from(self.pruner.steps)


class _Widening:
    """A load hook that resets the pruner's masks to keep everything, before dense weights are loaded.

    Trainer stores dense weights, and loads them before it calls any callback. Without this hook, the model's
    current masks would zero some of the loaded values. Loading the optimizer's state afterwards restores the
    checkpoint's masks.

    Attributes:
        names: the weights that have been widened, and whose masks the callback has yet to restore.
    """

    def __init__(self, managed: list[str]) -> None:
        self._managed = managed
        self.names: set[str] = set()

    def __reduce__(self) -> tuple[type["_Widening"], tuple[list[str]]]:
        return _Widening, ([],)  # A copy of the model is not being pruned.

    @torch.no_grad()
    def before_load(self, model: nn.Module, state: Mapping[str, object], prefix: str, *rest: object) -> None:
        managed = {id(model.get_parameter(name)): name for name in self._managed}
        for key, weight in model.named_parameters(remove_duplicate=False):
            stored = state.get(prefix + key)
            if id(weight) in managed and isinstance(weight, SparseTensor) and type(stored) is torch.Tensor:
                name = managed[id(weight)]
                self.names.add(name)
                apply_pattern(name, weight, Pattern.all_kept(weight.numel(), weight.device), optimizers=[])
