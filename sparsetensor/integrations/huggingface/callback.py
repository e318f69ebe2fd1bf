"""A callback that steps a pruner under Hugging Face's Trainer, logs its metrics and checkpoints its state."""

import os
import secrets
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...errors import SparsityWarning
from ...files import atomic
from ...model import sharded
from ...model.weight import Weight
from ...pruning import EarlyBird, Gradual, RigL
from ...pruning.model_weights import ModelWeights
from ...pruning.schedule import Schedule, check_schedule
from ...pruning.wrong_callback import ExplainsWrongCallback
from ...tensor import SparseTensor
from ...tensor.pattern import Pattern
from .. import run_state

if TYPE_CHECKING:
    from transformers import Trainer

__all__ = ["PruningCallback"]

# The callback's entry in a checkpoint's trainer_state.json holds its state. If the state has tensors, the
# entry holds the path of this file, and a random name of the run that the file repeats.
_ENTRY, _FILE = "sparsetensor", "sparsetensor_state.pt"


class PruningCallback(TrainerCallback, ExplainsWrongCallback):
    """Steps a pruner under Hugging Face's Trainer, after each optimizer step.

    The callback logs the pruner's metrics and the bytes that `register_comm_hook`'s hook has sent. It adds
    the state of both to Trainer's checkpoints, so a run can resume exactly from any of them.

    Args:
        pruner: a `Gradual`, a `RigL`, or an `EarlyBird` with `every`, made from the model that is trained.
            Without one, the callback serves only the communication hook.
        strict: whether a checkpoint from another schedule is refused, as in the pruner's `load_state_dict`.

    Example:
        >>> trainer = Trainer(model, arguments, train_dataset=data)  # doctest: +SKIP
        >>> PruningCallback(st.pruning.Gradual(model, 0.9, end=1000)).attach(trainer)  # doctest: +SKIP
        >>> trainer.train()  # doctest: +SKIP
    """

    # Trainer's loggers, which are known only after `attach`.
    _loggers: list[TrainerCallback] | None = None
    # The file that `resume_from` was given.
    _resumed_file: Path | None = None
    _saved_step = -1
    _strict = True

    def __init__(self, pruner: Gradual | RigL | EarlyBird | None = None, *, strict: bool = True) -> None:
        self.pruner, self._strict = pruner, strict
        if pruner is not None:
            check_schedule(pruner)
            self._widened = _Widening(pruner._prunable_names())
            pruner._model.register_load_state_dict_pre_hook(partial(_Widening.before_load, self._widened))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_loggers", "_model")}

    def attach(self, trainer: "Trainer") -> Self:
        """Add this callback to the trainer, so that its metrics also reach the loggers of `report_to`.

        Trainer calls those loggers before any callback in `callbacks=`, which can therefore not add to their
        logs.

        Args:
            trainer: the Trainer of the pruner's model.

        Returns:
            The callback.
        """
        from transformers.integrations import INTEGRATION_TO_CALLBACK

        callbacks, kinds = trainer.callback_handler.callbacks, tuple(INTEGRATION_TO_CALLBACK.values())
        self._loggers = [callback for callback in callbacks if isinstance(callback, kinds)]
        self._model = trainer.model
        if self not in callbacks:
            trainer.add_callback(self)
        return self

    def resume_from(self, checkpoint: str | os.PathLike[str]) -> None:
        """Prepare for `trainer.train(resume_from_checkpoint=checkpoint)`.

        Call it on every rank, after `attach`. A sharded model needs it, to get the checkpoint's masks before
        Trainer loads the values. So does a checkpoint that has been moved, unless it is in `output_dir`.

        Args:
            checkpoint: the checkpoint's folder.
        """
        if self._loggers is None:
            raise RuntimeError("call attach(trainer) before resume_from")
        self._resumed_file = Path(checkpoint, _FILE)
        if sharded.has_shards(self._model):
            run_state.restore_masks(self._model, _read([self._resumed_file]))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Check the run's settings, and restore the state of any checkpoint that Trainer has loaded."""
        self._check_arguments(args, kwargs["model"])
        self._saved_step, self._run = -1, secrets.token_hex(8)
        if self.pruner is not None:
            self.pruner._warn_if_unfinished(state.max_steps)
        if (stored := state.stateful_callbacks.get(_ENTRY)) is not None:
            if "file" in stored:
                stored = _read(
                    [self._resumed_file, Path(stored["file"]), _file_of(args, state)], stored["run"]
                )
            run_state.restore(kwargs["model"], self.pruner, stored, strict=self._strict)
        if self.pruner is not None:
            self.pruner._continue_from(state.global_step)
            self._restore_masks(self.pruner, kwargs["optimizer"])

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Step the pruner, and prepare for a checkpoint."""
        if self.pruner is not None:
            self.pruner.step(kwargs["optimizer"])
        if not run_state.has_tensors(kwargs["model"], self.pruner):
            state.stateful_callbacks[_ENTRY] = run_state.gather(kwargs["model"], self.pruner)
            return
        state.stateful_callbacks[_ENTRY] = {"file": str(_file_of(args, state).absolute()), "run": self._run}
        if control.should_save and not control.should_evaluate:
            self.on_save(args, state, control, **kwargs)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Like `on_step_end`, write the state just before Trainer saves, so that no checkpoint lacks it."""
        if control.should_save:
            self.on_save(args, state, control, **kwargs)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Write the state into the checkpoint's folder, if it does not fit into trainer_state.json."""
        if self._saved_step == state.global_step or not run_state.has_tensors(kwargs["model"], self.pruner):
            return
        self._saved_step, gathered = state.global_step, run_state.gather(kwargs["model"], self.pruner)
        if state.is_world_process_zero:
            _file_of(args, state).parent.mkdir(parents=True, exist_ok=True)
            with atomic.replacing(_file_of(args, state)) as draft:
                torch.save(gathered | {"run": self._run}, draft)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Add the metrics to each log of the training loss. Only the loggers get each layer's sparsity."""
        if "loss" in kwargs["logs"]:
            metrics = run_state.metrics(kwargs["model"], self.pruner)
            for logger in self._loggers or ():
                logger.on_log(args, state, control, **kwargs | {"logs": dict(metrics)})
            overall = {key: value for key, value in metrics.items() if "/" not in key}
            kwargs["logs"].update(overall)
            state.log_history[-1].update(overall)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Restore the masks, in case `load_best_model_at_end` has loaded weights, and pause the pruner."""
        if self.pruner is None:
            return
        self._restore_masks(self.pruner, kwargs["optimizer"])
        self.pruner._pause()
        if args.load_best_model_at_end and state.best_global_step:
            event = "load_best_model_at_end has loaded the model"
            self.pruner._warn_if_unfinished(state.best_global_step, event)
        elif isinstance(self.pruner, EarlyBird):
            self.pruner._warn_if_unfinished(state.global_step)

    def _check_arguments(self, args: TrainingArguments, model: nn.Module) -> None:
        if self._loggers is None and args.report_to:
            warnings.warn(
                "Trainer calls the loggers of report_to before any callback in callbacks=, so they will not "
                "get the sparsity. Add the callback with PruningCallback(pruner).attach(trainer) instead",
                SparsityWarning,
                stacklevel=2,
            )
        if getattr(args, "enable_jit_checkpoint", False) and run_state.has_tensors(model, self.pruner):
            raise ValueError(
                "Trainer calls no callback for a just-in-time checkpoint, so that checkpoint would lack the "
                "state of EarlyBird, top-k or a sharded model's masks: leave enable_jit_checkpoint out"
            )
        if not (args.fsdp and sharded.has_shards(model)) or args.save_strategy == "no":
            return
        if "SHARDED" not in str(args.fsdp_config.get("state_dict_type")) or args.load_best_model_at_end:
            raise ValueError(
                "Trainer can save a sharded model with packed weights only in shards, and cannot load its "
                "best checkpoint at the end: pass fsdp_config={'state_dict_type': 'SHARDED_STATE_DICT'}, and "
                "leave load_best_model_at_end out"
            )

    @torch.no_grad()
    def _restore_masks(self, pruner: Schedule, optimizer: torch.optim.Optimizer) -> None:
        """Prune the zeros of each widened weight, unless the optimizer state has restored its mask."""
        for name, weight in ModelWeights(pruner._model, pruner._prunable_names()).own.items():
            if name in self._widened.names and weight.own_pattern.full and pruner._has_pruned():
                weight.change_mask(Pattern.from_mask(weight.own_values() != 0), weight.stride, [optimizer])
        self._widened.names.clear()
        pruner._measure(pruner._weights())
        pruner._continue_from(pruner.steps)


def _file_of(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir or "", f"checkpoint-{state.global_step}", _FILE)


def _read(places: list[Path | None], run: str | None = None) -> dict[str, Any]:
    """Return the contents of the first of these files that exists and, if `run` is given, is that run's."""
    files = [file for file in places if file is not None]
    for file in filter(Path.exists, files):
        state: dict[str, Any] = torch.load(file, mmap=True, weights_only=True)
        if run in (None, state.get("run")):
            return state
    raise FileNotFoundError(
        f"the callback's part of the checkpoint is not at {str(files[0])!r}. If the checkpoint has moved, "
        "call callback.attach(trainer).resume_from(checkpoint) before training"
    )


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
                Weight(name, weight).change_mask(
                    Pattern.all_kept(weight.numel(), weight.device), weight.stride(), optimizers=[]
                )
