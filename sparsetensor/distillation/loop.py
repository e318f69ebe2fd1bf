"""The training loop of `distill`.

The schedule follows the fraction of the run that is done, by steps or by the clock. The learning rate warms
up, and then falls linearly to zero. After each tenth of the run, the student is judged on the held-out
batches.
"""

import dataclasses
import gc
import math
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm.auto import tqdm

from ..base.interrupts import uninterrupted
from ..compat.callers import users_line
from ..errors import SparsityWarning
from ..optim import OnValues
from ..pruning.batches import tensors_in
from ..pruning.sparsities import NOfM
from ..pruning.weights import Selectors
from ..tensor import SparseTensor
from . import rates, stages
from .checkpoints import Checkpoint, fingerprint
from .data import Data
from .objective import Loss, Objective
from .ranks import Ranks
from .vocabulary import head_layer

_EVALUATIONS = 10
_SECONDS_BETWEEN_SAVES = 600
_MOST_WARM_UP_STEPS = 20
# A tiny epsilon keeps the steps independent of the loss's scale. Weight decay would lead away from the
# teacher.
_ADAMW = {"betas": (0.8, 0.99), "eps": 1e-12, "weight_decay": 0, "fused": True}


class Options(NamedTuple):
    """The checked arguments of `distill`. At least one of `epochs` and `minutes` is given."""

    sparsity: float | NOfM | None
    epochs: float | None
    minutes: float | None
    lr: float | None
    include: Selectors
    exclude: Selectors


@dataclasses.dataclass
class _Position:
    """How far a run has come.

    Attributes:
        sparsities: the sparsity of each stage of pruning.
        stage: how many of those stages are done.
        stage_start: the step after which the student was last pruned. The losses are those since then.
    """

    sparsities: list[float | str]
    stage: int = 0
    stage_start: int = 0
    step: int = 0
    seconds: float = 0.0
    first_loss: float = math.inf
    best_loss: float = math.inf


class Distillation:
    """One run. The constructor checks the batches against both models, and changes nothing."""

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        batches: Iterable[object],
        held_out: Iterable[object] | None,
        loss: Loss | None,
        options: Options,
    ) -> None:
        self._student, self._teacher, self._options = student, teacher, options
        self._ranks = Ranks(next(student.parameters()).device)
        self._data = Data(batches, held_out)
        self._ranks.check_batch(self._data.first)
        self._objective = Objective(student, teacher, loss, self._data.first)
        self._steps = max(1, round(options.epochs * self._data.length)) if options.epochs else math.inf
        self._stages = None
        if options.sparsity is not None:
            first = self._data.peek(stages.CALIBRATION_BATCHES)
            self._stages = stages.Stages(student, options.sparsity, first, options.include, options.exclude)
        # The weights with the lowest held-out loss at the present sparsity, in CPU memory.
        self._best: dict[str, torch.Tensor] = {}

    def run(self, path: str | os.PathLike[str] | None, *, progress: bool) -> None:
        """Start the run, or continue it from the checkpoint at `path`."""
        self._checkpoint = None if path is None else Checkpoint(path, self._settings())
        self._shows = progress and self._ranks.rank == 0
        self._origin = self._fingerprint({})
        stored = self._checkpoint.read(self._origin) if self._checkpoint else None
        self._ranks.check_same(stored["position"]["step"] if stored else -1, "checkpoint, in a shared folder")
        if stored:
            self._at = _Position(**stored["position"])
        else:
            self._at = _Position(self._stages.sparsities() if self._stages else [])
            if not math.isfinite(loss := self._held_out_loss()):
                raise ValueError(f"the held-out loss is {loss}: a model's outputs are not finite")
        if self._stages:
            self._stages.pack()
        with _dense_tables_frozen(self._student):
            self._optimizer = self._new_optimizer()
            if stored:
                self._continue_from(stored)
            else:
                self._start_from(loss)
            del stored
            self._run_to_the_end()

    def _run_to_the_end(self) -> None:
        layout = "{l_bar}{bar}| {elapsed}, {remaining} left{postfix}"
        at, batches = self._at, self._data.stream(self._at.step)
        self._started = time.monotonic() - at.seconds
        self._bar = tqdm(
            desc="distilling",
            total=1,
            initial=self._done,
            bar_format=layout,
            smoothing=0,
            disable=not self._shows,
        )
        self._student.zero_grad()
        try:
            while self._done < 1 or at.stage < len(at.sparsities):
                if self._due_stage > at.stage:
                    self._prune()
                else:
                    self._train(batches)
        finally:
            self._bar.close()
            with uninterrupted():
                self._student.zero_grad()
                self._student.load_state_dict(self._best, strict=False)
        if at.best_loss >= at.first_loss:
            message = (
                f"training did not lower the held-out loss of {at.first_loss:.4g}, so its steps were undone. "
                "Give more batches or larger ones, or a lower lr"
                if at.step > at.stage_start
                else "the run ended with its last pruning, and left no time to train: run for longer"
            )
            warnings.warn(message, SparsityWarning, stacklevel=users_line().stack_level)

    @property
    def _done(self) -> float:
        return min(
            1, max(self._at.step / self._steps, self._at.seconds / 60 / (self._options.minutes or math.inf))
        )

    @property
    def _due_stage(self) -> int:
        return min(len(self._at.sparsities), 1 + int(self._done / stages.INTERVAL))

    def _continue_from(self, stored: dict[str, Any]) -> None:
        self._student.load_state_dict(stored["weights"], strict=False)
        self._optimizer.load_state_dict(stored["optimizer"])
        self._best, self._origin = stored["best"], stored["students"][0]
        self._say(f"continuing from step {self._at.step}")

    def _start_from(self, loss: float) -> None:
        """Make the present weights, which have this held-out loss, the ones that training must beat."""
        self._at.first_loss, self._at.best_loss, self._at.stage_start = loss, loss, self._at.step
        self._best = self._copy_of_weights()
        self._say(f"step {self._at.step}: held-out loss {loss:.4g}")
        self._save()

    def _prune(self) -> None:
        assert self._stages is not None
        self._student.load_state_dict(self._best, strict=False)
        self._optimizer = self._new_optimizer()
        stage, sparsities = self._due_stage, self._at.sparsities
        sparsity = sparsities[stage - 1]
        self._stages.prune(sparsity, is_last=stage == len(sparsities), progress=self._shows)
        with uninterrupted():
            if self._ranks.count > 1:  # Different GPUs may round differently, and so choose different masks.
                self._student.load_state_dict(self._ranks.from_first(self._copy_of_weights()), strict=False)
            self._at.stage = stage
            self._read_clock([])
            self._say(f"pruned to {sparsity if isinstance(sparsity, str) else f'{sparsity:.0%}'}")
            self._start_from(self._held_out_loss())

    def _train(self, batches: Iterator[object]) -> None:
        """Train until the run is done or the next stage is due. Ctrl-C takes effect between two steps."""
        model, at = self._ranks.wrap(self._objective), self._at
        with uninterrupted() as pressed:
            while True:
                tenths, saves = int(self._done * _EVALUATIONS), at.seconds // _SECONDS_BETWEEN_SAVES
                self._step(model, next(batches))
                is_interrupted = self._read_clock(pressed)
                is_over = self._done == 1 or self._due_stage > at.stage
                if is_over or int(self._done * _EVALUATIONS) > tenths:
                    self._evaluate()
                    self._save()
                elif is_interrupted or at.seconds // _SECONDS_BETWEEN_SAVES > saves:
                    self._save()
                if is_interrupted:
                    self._evaluate()  # This comes after the save, so that a resumed run is not affected.
                    pressed.append(True)  # Only another rank may have got the signal.
                if is_over or is_interrupted:
                    break
        del model
        gc.collect()  # DDP must let go of the parameters before they are pruned or wrapped again.

    def _step(self, model: nn.Module, batch: object) -> None:
        own, factor = self._ranks.share(batch)
        with torch.enable_grad():
            loss, excess = model(own)
            (loss * factor).backward()
        steps, groups = self._at.step - self._at.stage_start, self._optimizer.param_groups
        for parameter in self._student.parameters():
            if parameter.grad is not None:  # One bad batch must not end a long run. A test would synchronize.
                parameter.grad.nan_to_num_(0, 0, 0)
        if self._options.lr is None and steps < rates.MEASURED_STEPS:
            rates.measure(self._optimizer, self._ranks.mean(excess.item() * factor), is_first=steps == 0)
        warm_up = (steps + 1) / min(_MOST_WARM_UP_STEPS, self._steps / 10)
        for group in groups:
            group["lr"] = (self._options.lr or group["peak_lr"]) * min(1, warm_up) * (1 - self._done)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._at.step += 1

    def _read_clock(self, pressed: list[bool]) -> bool:
        """Agree with the other ranks on the time that has passed, and return whether any got a Ctrl-C."""
        self._at.seconds, presses = self._ranks.maximum([time.monotonic() - self._started, len(pressed)])
        self._bar.update(self._done - self._bar.n)
        return presses > 0

    def _evaluate(self) -> None:
        loss = self._held_out_loss()
        self._say(f"step {self._at.step}: held-out loss {loss:.4g}")
        self._bar.set_postfix_str(f"held-out loss {loss:.4g}, from {self._at.first_loss:.4g}")
        if not math.isfinite(loss):
            raise ValueError(
                f"the held-out loss has become {loss}. The student keeps its best weights: try a lower lr"
            )
        if loss < self._at.best_loss:
            self._best.clear()  # The old copy is freed before the new one is made.
            self._at.best_loss, self._best = loss, self._copy_of_weights()

    def _held_out_loss(self) -> float:
        shares = map(self._ranks.share, self._data.held_out)
        total = sum(self._objective(own)[0].item() * factor for own, factor in shares)
        return self._ranks.mean(total / len(self._data.held_out))

    def _new_optimizer(self) -> OnValues:
        groups = [
            {"params": [parameter]} for parameter in self._student.parameters() if parameter.requires_grad
        ]
        return OnValues(groups, torch.optim.AdamW, **_ADAMW)

    def _weights(self) -> dict[str, torch.Tensor]:
        """Return the parameters that the run may change."""
        named = self._student.named_parameters()
        return {name: p.detach() for name, p in named if p.requires_grad or isinstance(p, SparseTensor)}

    def _copy_of_weights(self) -> dict[str, torch.Tensor]:
        return {name: weight.to("cpu", copy=True) for name, weight in self._weights().items()}

    def _fingerprint(self, weights: dict[str, torch.Tensor]) -> float:
        """Return the fingerprint that the student would have with these weights."""
        return fingerprint((dict(self._student.named_parameters()) | weights).values())

    def _settings(self) -> dict[str, object]:
        return {
            "sparsity": str(self._options.sparsity),
            "epochs": self._options.epochs,
            "minutes": self._options.minutes,
            "lr": self._options.lr,
            "number of batches": self._data.length,
            "data": fingerprint(tensors_in(self._data.first)),
            "teacher": fingerprint(self._teacher.parameters()),
        }

    def _save(self) -> None:
        if self._checkpoint is None or self._ranks.rank:
            return
        state: dict[str, Any] = {
            "weights": self._weights(),
            "best": self._best,
            "optimizer": self._optimizer.state_dict(),
        }
        # The run can be continued with the original student, or with the one that an interruption has left.
        state["students"] = [self._origin, self._fingerprint({}), self._fingerprint(self._best)]
        self._checkpoint.write(state | {"position": dataclasses.asdict(self._at)})

    def _say(self, message: str) -> None:
        if self._shows:
            tqdm.write(message, file=sys.stderr)


@contextmanager
def _dense_tables_frozen(student: nn.Module) -> Iterator[None]:
    """Freeze the embeddings and the head over the vocabulary within the block, unless they are packed.

    Training those gains nothing that we could measure, and their dense state would be most of the memory.
    """
    layers = [m for m in student.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    tables = nn.ModuleList(filter(None, [*layers, head_layer(student)])).parameters()
    with ExitStack() as stack:
        for table in tables:
            if table.requires_grad and table.dim() > 1 and not isinstance(table, SparseTensor):
                stack.callback(table.requires_grad_)
                table.requires_grad_(False)
        yield
