"""`Pipeline`: a model's layers spread over ranks, trained as one."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import nn

from ..base.arguments import check_count
from ..model.distributed_module import DistributedModule
from . import batches, checkpoints, gradients, norms
from .assembly import assemble, check_grid, check_loss
from .batches import LossWeight, Microbatch
from .grid import Grid, disagreement
from .layers import Layers, by_name
from .p2p import Channel
from .run import run
from .schedule import default_in_flight
from .stage import Stage
from .ties import difference
from .timeline import Timeline


class _ParametersDiffer(Exception):
    pass


class Pipeline(DistributedModule):
    """This rank's stage of a pipeline, as a module. Make it, and call each method here, on every rank.

    Args:
        layers: modules, or functions that make one, in a list, a dict by name or an `nn.Sequential`. Each
            takes the output of the one before. A tuple or dict is spread over several arguments.
        loss_fn: from the last layer's output and the targets to their mean loss.
        stages: how many ranks share one copy of the model. By default all. Further ranks form replicas.
        microbatches: the pieces of each replica's part of a batch. By default four for each stage.
        transport: "mpi", "torch", or an mpi4py communicator. By default, the launcher's own.
        split: the first layer of each later stage, by name or index. By default, costs are balanced.
        costs: each layer's cost. By default, the number of its weights.
        ties: groups of parameter names that share the first one's parameter. Only factories need it.
        device: where this rank's layers go. "cuda" means this rank's own GPU.
        in_flight: the most microbatches between their forward and backward pass. By default `stages + 2`.
        checkpoint: whether to recompute each layer's activations in backward.
        per_replica: whether each replica is given its own batch, and not all of them the global one.
        loss_weight: from a microbatch's targets to what `loss_fn` divides by. By default the int64 targets
            that are not ignored, or else the samples.
        timeout, pack_zeros, cuda_aware: as for `Channel`.

    Attributes:
        rank, stage, stages, replica, replicas: this rank's place in the grid.
        split: the index of the first layer of each later stage.
    """

    def __init__(
        self,
        layers: Layers,
        loss_fn: Callable[[Any, Any], torch.Tensor],
        *,
        stages: int | None = None,
        microbatches: int | None = None,
        transport: Any = None,
        split: Sequence[int | str] | None = None,
        costs: Sequence[float] | None = None,
        ties: Iterable[Sequence[str]] = (),
        device: torch.device | str | None = None,
        in_flight: int | None = None,
        checkpoint: bool = False,
        per_replica: bool = False,
        loss_weight: LossWeight | None = None,
        timeout: float = 600,
        pack_zeros: bool = True,
        cuda_aware: bool = False,
    ) -> None:
        super().__init__()
        channel = Channel(
            transport, device=device, timeout=timeout, pack_zeros=pack_zeros, cuda_aware=cuda_aware
        )
        try:
            with Grid(channel, 1).agreement() as facts:
                named, stages = by_name(layers), channel.size if stages is None else stages
                check_grid(stages, channel.size, len(named))
                check_loss(loss_fn)
                self._microbatches = 4 * stages if microbatches is None else microbatches
                self._in_flight = default_in_flight(stages) if in_flight is None else in_flight
                check_count(self._microbatches, "microbatches")
                check_count(self._in_flight, "in_flight")
                facts.update(layers=list(named), stages=stages, microbatches=self._microbatches)
                facts.update(in_flight=self._in_flight, per_replica=bool(per_replica))
            self._grid = grid = Grid(channel, stages)
            self.rank, self.stage, self.stages = grid.rank, grid.stage, grid.stages
            self.replica, self.replicas = grid.replica, grid.replicas
            self.split: list[int] = []  # Set now, so that no layer takes the name.
            target = None if device is None else channel.device
            own, self.split, self._ties = assemble(grid, self, named, split, costs, ties, target)
            self._device = target or next((p.device for p in self.parameters()), torch.device("cpu"))
            on_cpu = grid.fold(self._device.type == "cpu", min)
            self._copies = gradients.Copies(
                grid, self, self._ties, self._device if on_cpu else channel.device
            )
        except BaseException as error:
            channel._close(error)
            raise
        self._stage, self._per_replica = Stage(own, checkpoint), per_replica
        self._loss_fn = lambda output, targets: loss_fn(output, targets)  # A module is not to be a layer.
        self._loss_is_sum = getattr(loss_fn, "reduction", None) == "sum"
        self._weigh = loss_weight or batches.usual_weight(loss_fn)
        self._timeline: Timeline | None = None

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent point to point, such as activations and their gradients."""
        return self._grid.channel.bytes_sent

    @property
    def bytes_reduced(self) -> int:
        """What this rank has handed to all-reduces."""
        return self._copies.bytes_reduced

    def step(
        self, inputs: Any, targets: Any, *, scaler: "torch.amp.GradScaler | None" = None
    ) -> torch.Tensor:
        """Forward and backward. Returns the batch's mean loss, and adds its gradient to each `.grad`.

        With a `scaler` the gradients are scaled, and an overflow on any rank makes every rank's step skip.
        """
        grid, scaled = self._grid, scaler is not None and scaler.is_enabled()
        microbatches, total = self._begin("step with a scaler" if scaled else "step", inputs, targets)
        with grid.fatal(), torch.enable_grad():
            one = torch.ones((), device=self._device)
            scale = one if scaler is None else scaler.scale(one)
            reduction = gradients.Sum(self._copies)
            with reduction.apart():
                losses = self._losses(microbatches, total, scale, reduction.overlapping)
                with self._span("all-reduce and loss"):
                    reduction.start_rest()
                    loss = self._add_up(losses)
                    reduction.finish()
            if scaled:
                norms.agree_on_overflow(grid, list(self.parameters()))
        return loss

    @torch.no_grad()
    def evaluate(self, inputs: Any, targets: Any) -> torch.Tensor:
        """The batch's mean loss, without gradients. Call `eval()` first, as for any module."""
        microbatches, total = self._begin("evaluate", inputs, targets)
        with self._grid.fatal():
            return self._add_up(self._losses(microbatches, total, None, nullcontext))

    @torch.no_grad()
    def predict(self, inputs: Any) -> Any:
        """The last layer's outputs for the batch, on the CPU, without gradients."""
        grid, outputs = self._grid, []
        microbatches, _ = self._begin("predict", inputs, None)

        def keep(output: Any, microbatch: Microbatch) -> tuple[None, None]:
            outputs.append(batches.moved(output, torch.device("cpu")))
            return None, None

        with grid.fatal():
            self._run(microbatches, keep, nullcontext)
            ranks = grid.ranks(range(grid.stages), [grid.replica]) if self._per_replica else None
            outputs = grid.fold(outputs, list.__add__, ranks)
        return batches.joined(outputs) if outputs else None

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """`torch.nn.utils.clip_grad_norm_` over the whole model. Returns the norm before clipping."""
        with self._grid.fatal():
            norm = norms.total_norm(self._copies, self, float(norm_type))
        nn.utils.clip_grads_with_norm_(list(self.parameters()), max_norm, norm)
        return norm

    def save_optimizer(self, optimizer: torch.optim.Optimizer, path: str | os.PathLike[str]) -> None:
        """Write all stages' optimizer state to one packed file. `sparsetensor.save` writes the weights."""
        self._announce("save_optimizer")
        checkpoints.save_optimizer(self._grid, self, self._ties, optimizer, path)

    def load_optimizer(self, optimizer: torch.optim.Optimizer, path: str | os.PathLike[str]) -> None:
        """Read this stage's part of such a file, from any grid. Load the weights first."""
        self._announce("load_optimizer")
        checkpoints.load_optimizer(self._grid, self, self._ties, optimizer, path)

    @contextmanager
    def timeline(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Record every rank's passes in the block. At its end, rank 0 writes a trace for Perfetto."""
        self._timeline = timeline = Timeline(self._device)
        try:
            yield
        finally:
            self._timeline = None
        timeline.write(self._grid, path)

    def close(self) -> None:
        """Free the connections and their threads. It happens by itself when the process exits."""
        self._grid.channel.close()

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a Pipeline is not called: use step(inputs, targets), evaluate or predict")

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a Pipeline holds connections, so it cannot be copied or pickled: use sparsetensor.save"
        )

    def _on_any_rank(self, true_here: bool) -> bool:
        return self._grid.fold(true_here, max)

    def _announce(self, call: str) -> None:
        with self._grid.agreement(_explained) as facts:
            facts["the call"] = call

    def _save(self, path: str | os.PathLike[str]) -> None:
        self._announce("save")
        checkpoints.save_weights(self._grid, self, self._ties, path)

    def _load(self, path: str | os.PathLike[str], strict: bool) -> None:
        self._announce("load")
        checkpoints.load_weights(self._grid, self, self._ties, path, strict)

    def _span(self, name: str, microbatch: int | None = None) -> AbstractContextManager[None]:
        return nullcontext() if self._timeline is None else self._timeline.span(name, microbatch)

    def _begin(self, call: str, inputs: Any, targets: Any) -> tuple[list[Microbatch], float]:
        """This replica's microbatches, and the weight of all replicas'. First the ranks compare notes."""
        grid, own = self._grid, self._per_replica
        batch = f"the batch of replica {grid.replica}" if own else "the batch"
        try:
            with grid.agreement(_explained) as facts:
                weigh = None if call == "predict" else self._weigh
                shares = batches.cut(inputs, targets, 1 if own else grid.replicas, self._microbatches, weigh)
                facts.update({"the call": call, batch: batches.fingerprint(inputs, targets)})
                facts[f"the weights of {batch}"] = [sum(m.weight for m in share) for share in shares]
                facts.update(self._copies.digests() if call.startswith("step") else {})
        except _ParametersDiffer as differing:
            with grid.agreement(difference) as facts:
                facts.update(self._copies.signatures())
            raise ValueError(f"the ranks differ in {differing}") from None
        total = sum(sum(facts[key]) for key in sorted(facts) if key.startswith("the weights"))
        if total == 0:
            raise ValueError("the batch has no sample, or no target that counts")
        return shares[0 if own else grid.replica], total

    def _run(
        self,
        microbatches: list[Microbatch],
        finish: Callable[[Any, Microbatch], Any],
        last_backward: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        def forward(x: Any, microbatch: Microbatch) -> Any:
            output = self._stage(batches.moved(microbatch.inputs, self._device) if self._grid.first else x)
            return finish(output, microbatch) if self._grid.last else output

        run(self._grid, microbatches, self._in_flight, forward, self._span, last_backward)

    def _losses(
        self,
        microbatches: list[Microbatch],
        total: float,
        scale: torch.Tensor | None,
        last_backward: Callable[[], AbstractContextManager[Any]],
    ) -> list[torch.Tensor]:
        """On the last stage, each microbatch's share of the loss."""
        losses = []

        def finish(output: Any, microbatch: Microbatch) -> tuple[torch.Tensor, torch.Tensor | None]:
            loss = self._loss_fn(output, batches.moved(microbatch.targets, self._device))
            if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
                found = (
                    f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
                )
                raise TypeError(f"loss_fn must return a tensor with one element, the mean, but gave {found}")
            if scale is not None and not loss.requires_grad:
                raise RuntimeError("the loss depends on no parameter that requires a gradient")
            share = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
            share = share if self._loss_is_sum else share * (microbatch.weight / total)
            losses.append(share.detach())
            return share, scale

        self._run(microbatches, finish, last_backward)
        return losses

    def _add_up(self, losses: list[torch.Tensor]) -> torch.Tensor:
        own = [torch.stack(losses).sum().cpu()] if losses else []
        return self._grid.fold(own, lambda ours, theirs: [sum(ours + theirs)] if ours or theirs else [])[0]


def _explained(key: str, one: Any, other: Any) -> Exception:
    if key.startswith("the parameters"):
        return _ParametersDiffer(key)
    advice = ". Make each call on every rank" if key == "the call" else ""
    if key.startswith("the batch"):
        advice = ". Pass inputs and targets on every rank, drawn from a generator that all seed alike"
    return disagreement(key, one, other, advice)
