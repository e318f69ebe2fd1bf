"""A callback that runs the `Gradual` and `RigL` pruners under Lightning."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..pruning import Gradual, RigL
from ..pruning.schedule import check_schedule
from ..pruning.wrong_callback import ExplainsWrongCallback

__all__ = ["PruningCallback"]


class PruningCallback(Callback, ExplainsWrongCallback):
    """Steps a pruner under Lightning, after each batch in which an optimizer stepped.

    The pruner's state goes into the trainer's checkpoints, so a run resumes from any of them.

    Args:
        pruner: a `Gradual` or `RigL`, made from the module that is trained.

    Example:
        >>> callback = PruningCallback(st.pruning.Gradual(module, 0.9, end=1000))  # doctest: +SKIP
        >>> lightning.Trainer(callbacks=[callback]).fit(module, loader)  # doctest: +SKIP
    """

    def __init__(self, pruner: Gradual | RigL) -> None:
        check_schedule(pruner)
        self.pruner = pruner
        self._global_step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Warn if the run is too short for the pruner, and prepare its next step."""
        self._global_step = trainer.global_step
        self.pruner._warn_if_unfinished(trainer.estimated_stepping_batches)
        self.pruner._continue_from(self.pruner.steps)  # The pruner may have been copied to a new process.

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: object, **kwargs: object
    ) -> None:
        """Step the pruner, unless this batch only accumulated gradients."""
        if trainer.global_step != self._global_step:
            self._global_step = trainer.global_step
            self.pruner.step(*trainer.optimizers)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Tell the pruner that no further step is coming."""
        self.pruner._pause()

    def state_dict(self) -> dict[str, Any]:
        """Return the pruner's state, which Lightning puts into its checkpoints."""
        return self.pruner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the pruner's state from one of Lightning's checkpoints."""
        self.pruner.load_state_dict(state_dict)
