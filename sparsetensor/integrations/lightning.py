"""A callback that steps a pruner under Lightning, logs its metrics and checkpoints its state."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ..base import migrations
from ..model import sharded
from ..pruning import EarlyBird, Gradual, RigL
from ..pruning.schedule import check_schedule
from ..pruning.wrong_callback import ExplainsWrongCallback
from . import run_state

__all__ = ["PruningCallback"]

Pruner = Gradual | RigL | EarlyBird


class PruningCallback(Callback, ExplainsWrongCallback):
    """Steps a pruner under Lightning, after each batch in which an optimizer stepped.

    The callback logs the pruner's metrics and the bytes that `register_comm_hook`'s hook has sent. It adds
    the state of both to the trainer's checkpoints, so a run can resume exactly from any of them. For a
    sharded model, set `trainer.ckpt_path` before `fit`, so that the callback can restore the masks first.

    Args:
        pruner: a `Gradual`, a `RigL`, or an `EarlyBird` with `every`, made from the module that is trained.
            If `configure_model` builds and shards the model, pass a function that makes the pruner from the
            module. Without a pruner, the callback serves only the communication hook.
        strict: whether a checkpoint from another schedule is refused, as in the pruner's `load_state_dict`.

    Example:
        >>> callback = PruningCallback(st.pruning.Gradual(module, 0.9, end=1000))  # doctest: +SKIP
        >>> lightning.Trainer(callbacks=[callback]).fit(module, loader)  # doctest: +SKIP
    """

    _strict = True
    _make_pruner: Callable[[LightningModule], Pruner] | None = None
    _module: torch.nn.Module | None = None
    # A loaded state, which waits until Lightning has loaded the optimizers too.
    _loaded: dict[str, Any] | None = None

    def __init__(
        self, pruner: Pruner | Callable[[LightningModule], Pruner] | None = None, *, strict: bool = True
    ) -> None:
        self._strict = strict
        self.pruner: Pruner | None = None
        if callable(pruner) and not isinstance(pruner, torch.nn.Module):
            self._make_pruner = pruner
        elif pruner is not None:
            check_schedule(pruner)
            self.pruner = cast(Pruner, pruner)
        self._global_step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Remember the module, since `state_dict` is not given it."""
        self._module = pl_module

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make the pruner if there is none yet, and give a sharded model the checkpoint's masks."""
        if self.pruner is None and self._make_pruner is not None:
            self.pruner = self._make_pruner(pl_module)
            check_schedule(self.pruner)
        if trainer.ckpt_path and sharded.has_shards(pl_module):
            path = Path(trainer.ckpt_path)
            file = path / "meta.pt" if path.is_dir() else path
            checkpoint = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
            if "masks" in (state := checkpoint["callbacks"].get(self.state_key, {})):
                run_state.restore_masks(pl_module, state)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restore any loaded state, warn if the run is too short, and prepare the pruner's next step."""
        self._global_step, loaded, self._loaded = trainer.global_step, self._loaded, None
        if loaded is not None:
            run_state.restore(pl_module, self.pruner, loaded, strict=self._strict)
        if self.pruner is not None:
            self.pruner._warn_if_unfinished(trainer.estimated_stepping_batches)
            self.pruner._continue_from(self.pruner.steps)  # The pruner may have been copied to a new process.

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: object, **kwargs: object
    ) -> None:
        """Step the pruner and log its metrics, unless this batch only accumulated gradients."""
        if trainer.global_step == self._global_step:
            return
        self._global_step = trainer.global_step
        if self.pruner is not None:
            self.pruner.step(*trainer.optimizers)
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and trainer.global_step % every == 0:
            for logger in trainer.loggers:
                logger.log_metrics(run_state.metrics(pl_module, self.pruner), step=trainer.global_step - 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Tell the pruner that no further step is coming."""
        if self.pruner is not None:
            self.pruner._pause()
        if isinstance(self.pruner, EarlyBird):
            self.pruner._warn_if_unfinished(self.pruner.steps)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the pruner and the communication hook. Lightning calls this on every rank."""
        module = self._module if self.pruner is None or self._module is not None else self.pruner._model
        return self._loaded or ({} if module is None else run_state.gather(module, self.pruner))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep the state from one of Lightning's checkpoints until training starts."""
        self._loaded = (
            state_dict if "pruner" in state_dict else migrations.lightning_callback_state(state_dict)
        )
