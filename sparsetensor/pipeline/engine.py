"""`Pipeline`, which spreads a model's layers over ranks and trains them as one."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, NoReturn
from weakref import WeakSet

import torch
from torch import nn

from ..base import generators
from ..files import packed
from ..files.contents import Contents
from ..model import stale_layers
from ..model.distributed_module import DistributedModule, Value
from . import batches, checkpoints, gradients, norms
from .assembly import assemble, check_layer_count, check_loss
from .batches import LossFunction, LossWeight, Microbatch
from .grid import Grid, disagreement
from .layers import Layers, by_name
from .loss import FinishedLoss
from .meshes import places_of_ranks
from .options import PipelineOptions
from .p2p import Channel
from .p2p.connection import TransportChoice
from .p2p.trees import Message
from .run import LastBackward, run_batch
from .schedule import default_in_flight
from .stage import Stage
from .ties import layout_mismatch, parameter_places
from .timeline import Timeline

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class _CollectiveCall(Enum):
    """A method that all ranks must call together. The value names it in the error if they do not."""

    STEP = "step"
    SCALED_STEP = "step with a scaler"
    EVALUATE = "evaluate"
    PREDICT = "predict"
    SAVE = "save"
    LOAD = "load"
    SAVE_OPTIMIZER = "save_optimizer"
    LOAD_OPTIMIZER = "load_optimizer"


_TRAINING_CALLS = (_CollectiveCall.STEP, _CollectiveCall.SCALED_STEP)


class _ParametersDiffer(Exception):
    """The digests of the parameters differ between ranks. A second exchange then finds which one."""


class Pipeline(DistributedModule):
    """This rank's stage of a pipeline, as a module. Create it, and call its methods, on every rank.

    Args:
        layers: a list, a dict by name or an `nn.Sequential` of modules, or of factories, which are functions
            that return a module. Each layer is called on the previous layer's output. A tuple or a dict is
            unpacked if the layer takes several arguments.
        loss_fn: takes the last layer's output and the targets, and returns their mean loss.
        stages: how many ranks share one copy of the model. The default is all ranks. With fewer stages, the
            pipeline is replicated.
        microbatches: the number of microbatches in each replica's part of a batch. By default four per stage.
        transport: "mpi", "torch", or an mpi4py communicator. The default is "mpi" under mpiexec, and
            otherwise "torch".
        split: the first layer of each stage after the first, by name or index. By default, the stages are
            balanced by `costs`.
        costs: each layer's cost. By default, the number of its weights.
        ties: groups of names of tied parameters. Each group shares the parameter of its first name. This is
            needed only for factories, since ties between modules are detected.
        device: the device for this rank's layers. "cuda" means this rank's GPU, which becomes the current
            device.
        in_flight: how many microbatches may be between their forward and backward pass at once. By default
            `stages + 2`.
        checkpoint: whether to recompute each layer's activations in backward.
        per_replica: whether each replica is passed its own batch. By default, every rank is passed the global
            batch.
        loss_weight: takes a microbatch's targets, and returns the number that `loss_fn` divides by. By
            default this is the number of int64 targets that are not ignored, or for other targets the number
            of samples.
        timeout: how many seconds a wait for another rank may take.
        pack_zeros: whether to leave the zeros of dense activations out of messages, where that saves bytes.
        cuda_aware: whether MPI accepts CUDA memory. If not, tensors are copied through pinned host memory.
        mesh: a DeviceMesh of all ranks, in place of `stages`. Its dimensions are named "pp" for the stages,
            "dp" for the replicas, and "tp" for the ranks over which the layers are tensor-parallel.

    Attributes:
        rank, stage, stages, replica, replicas: this rank's place in the grid.
        split: the index of the first layer of each later stage.

    Raises:
        ValueError: on every rank, if the ranks differ in their layers or options.
        MaskError: on every rank, if copies of a parameter have different masks.

    Example:
        >>> layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> pipe = st.pipeline.Pipeline(st.sparsify(layers, {"0.weight": torch.eye(8)}), nn.MSELoss())
        >>> optimizer = torch.optim.AdamW(pipe.parameters())
        >>> loss = pipe.step(torch.randn(16, 8), torch.randn(16, 2))
        >>> optimizer.step()
        >>> pipe.close()
    """

    def __init__(
        self,
        layers: Layers,
        loss_fn: LossFunction,
        *,
        stages: int | None = None,
        microbatches: int | None = None,
        transport: TransportChoice = None,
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
        mesh: "DeviceMesh | None" = None,
    ) -> None:
        super().__init__()
        # The channel changes device when the stage's layers are known.
        start = "cpu" if device is None else device
        channel = Channel(
            transport, device=start, timeout=timeout, pack_zeros=pack_zeros, cuda_aware=cuda_aware
        )
        try:
            with Grid(channel).agreement() as facts:
                named, places = by_name(layers), places_of_ranks(channel, stages, mesh)
                stages = places.shape[1]
                check_layer_count(len(named), stages)
                check_loss(loss_fn)
                self._options = options = PipelineOptions(
                    stages=stages,
                    microbatches=4 * stages if microbatches is None else microbatches,
                    in_flight=default_in_flight(stages) if in_flight is None else in_flight,
                    split=split,
                    costs=costs,
                    ties=ties,
                    device=None if device is None else channel.device,
                    checkpoint=bool(checkpoint),
                    per_replica=bool(per_replica),
                    loss_weight=loss_weight or batches.default_loss_weight(loss_fn),
                )
                facts.update(layers=list(named), **options.shared_facts(), mesh=places.tolist())
            self._grid = grid = Grid(channel, places)
            self.rank, self.stage, self.stages = grid.rank, grid.stage, grid.stages
            self.replica, self.replicas = grid.replica, grid.replicas
            self.split: list[int] = []  # Set this now, so that a layer with this name is rejected.
            own_layers, self.split, self._ties, placement = assemble(grid, self, named, options)
            self._device, self._inputs_on_host = placement
            self._places = parameter_places(grid, self, self._ties)
            self._copies = gradients.ParameterCopies(grid, self, self._ties)
        except BaseException as error:
            channel._close(error)
            raise
        self._stage = Stage(own_layers, options)
        # The lambda keeps a loss that is a module from being registered as one of the layers.
        self._loss_fn = lambda output, targets: loss_fn(output, targets)
        self._loss_is_sum = getattr(loss_fn, "reduction", None) == "sum"
        self._timeline: Timeline | None = None
        # Weak references to the modules that the user has passed in, for `_mark_other_stages`.
        self._given = WeakSet(layer for layer in named.values() if isinstance(layer, nn.Module))

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent point to point, such as activations and their gradients."""
        return self._grid.channel.bytes_sent

    @property
    def bytes_reduced(self) -> int:
        """The bytes that this rank has handed to all-reduces."""
        return self._copies.bytes_reduced

    def step(
        self, inputs: Message, targets: Message, *, scaler: "torch.amp.GradScaler | None" = None
    ) -> torch.Tensor:
        """Run a batch forward and backward, and add the gradient of its loss to each parameter's `.grad`.

        Args:
            inputs: what the first layer takes: a tensor, or tensors in tuples, lists and dicts, with the
                samples along the first dimension. Every rank passes the same batch, unless `per_replica` is
                set.
            targets: the second argument of `loss_fn`, in the same form as `inputs`.
            scaler: a GradScaler. The gradients are then scaled, and an overflow on any rank makes every
                rank's optimizer skip its step.

        Returns:
            The batch's mean loss, on every rank. Its backward pass has run, so do not call `backward`.

        Raises:
            ValueError: on every rank, before any work, if the ranks differ in their call or their batch.
            MaskError: on every rank, before any work, if copies of a parameter have different masks.
            ConnectionError: if another rank has failed or exited.
            TimeoutError: if another rank has stalled.
        """
        grid, scaled = self._grid, scaler is not None and scaler.is_enabled()
        microbatches, total_weight = self._agree_on_batch(
            _CollectiveCall.SCALED_STEP if scaled else _CollectiveCall.STEP, inputs, targets
        )
        self._mark_other_stages()
        with grid.closing_on_error(), torch.enable_grad():
            one = torch.ones((), device=self._device)
            scale = one if scaler is None else scaler.scale(one)
            reduction = gradients.GradientReduction(self._copies)
            with reduction.without_accumulated():
                losses = self._losses(microbatches, total_weight, scale, reduction.overlapping)
                with self._span("all-reduce and loss"):
                    reduction.start_rest()
                    loss = self._total_loss(losses)
                    reduction.finish()
            if scaled:
                norms.agree_on_overflow(grid, list(self.parameters()))
        return loss.as_subclass(FinishedLoss)

    @torch.no_grad()
    def evaluate(self, inputs: Message, targets: Message) -> torch.Tensor:
        """Return the batch's mean loss, without gradients. Call `eval()` first, as for any module.

        Args:
            inputs: what the first layer takes, as for `step`.
            targets: the second argument of `loss_fn`, as for `step`.
        """
        microbatches, total_weight = self._agree_on_batch(_CollectiveCall.EVALUATE, inputs, targets)
        with self._grid.closing_on_error():
            return self._total_loss(
                self._losses(microbatches, total_weight, scale=None, last_backward=nullcontext)
            )

    @torch.no_grad()
    def predict(self, inputs: Message) -> Message:
        """Return the last layer's outputs for the batch, on every rank, on the CPU and without gradients.

        Args:
            inputs: what the first layer takes, as for `step`.
        """
        grid, outputs = self._grid, []
        microbatches, _ = self._agree_on_batch(_CollectiveCall.PREDICT, inputs, targets=None)

        def keep(output: Message, microbatch: Microbatch) -> tuple[None, None]:
            outputs.append(batches.to_device(output, torch.device("cpu")))
            return None, None

        with grid.closing_on_error():
            self._run(microbatches, keep, nullcontext)
            ranks = (
                grid.ranks(range(grid.stages), [grid.replica])
                if self._options.per_replica
                else grid.ranks(range(grid.stages))
            )
            outputs = grid.reduce(outputs, list.__add__, ranks)
        return batches.concatenate(outputs) if outputs else None

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip the whole model's gradient, as `torch.nn.utils.clip_grad_norm_` does in one process.

        Args:
            max_norm: the largest norm that the gradient may keep.
            norm_type: the order of the norm, which may be `torch.inf`.

        Returns:
            The norm before clipping.
        """
        with self._grid.closing_on_error():
            norm = norms.total_norm(self._copies, self, float(norm_type))
        norms.clip(list(self.parameters()), max_norm, norm)
        return norm

    def save_optimizer(self, optimizer: torch.optim.Optimizer, path: str | os.PathLike[str]) -> None:
        """Write all stages' optimizer state to one packed file. `sparsetensor.save` writes the weights.

        Args:
            optimizer: this rank's optimizer, made from `pipe.parameters()`.
            path: the file, which rank 0 writes.
        """
        self._check_same_call(_CollectiveCall.SAVE_OPTIMIZER)
        checkpoints.save_optimizer(self._grid, self, self._ties, optimizer, path)

    def load_optimizer(self, optimizer: torch.optim.Optimizer, path: str | os.PathLike[str]) -> None:
        """Load this stage's part of a file from `save_optimizer`. Load the weights first.

        The file may have been written with any number of stages, replicas and shards.

        Args:
            optimizer: this rank's optimizer, of the class that was saved.
            path: the file, which every rank must be able to read.

        Raises:
            ValueError: on every rank, if the file does not match the optimizer. No optimizer is changed.
        """
        self._check_same_call(_CollectiveCall.LOAD_OPTIMIZER)
        checkpoints.load_optimizer(self._grid, self, self._ties, optimizer, path)

    @contextmanager
    def timeline(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Record every rank's passes during a `with` block.

        Args:
            path: the file to which rank 0 writes a trace for Perfetto, at the end of the block.
        """
        self._timeline = timeline = Timeline(self._device)
        try:
            yield
        finally:
            self._timeline = None
        timeline.write(self._grid, path)

    def close(self) -> None:
        """Free the connections and their threads. This happens automatically when the process exits."""
        self._grid.channel.close()

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        """Raise TypeError, since one stage alone computes nothing. Use `step`, `evaluate` or `predict`."""
        raise TypeError(
            "a Pipeline cannot be called like a module: use step(inputs, targets), evaluate or predict"
        )

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a Pipeline holds connections, so it cannot be copied or pickled: use sparsetensor.save"
        )

    def _reduce(
        self, value: Value, combine: Callable[[Value, Value], Value], ranks: Sequence[int] | None = None
    ) -> Value:
        return self._grid.reduce(value, combine, ranks)

    def _mark_other_stages(self) -> None:
        """Mark the other stages' layers in the user's model as stale, since this rank never updates them."""
        for layer in set(self._given).difference(self.modules()):
            if any(True for _ in chain(layer.parameters(), layer.buffers())):
                stale_layers.mark(layer)

    def _check_same_call(self, call: _CollectiveCall) -> None:
        """Raise on every rank unless all ranks are calling the same method."""
        with self._grid.agreement(_explain_difference) as facts:
            facts["the call"] = call.value

    def _save(self, path: str | os.PathLike[str]) -> None:
        self._write_weights(partial(packed.write, path))

    def _write_weights(self, write: Callable[[Contents], None]) -> None:
        """Have rank 0 call `write` with the whole model's state. This is a collective."""
        self._check_same_call(_CollectiveCall.SAVE)
        checkpoints.write_weights(self._grid, self, self._ties, write)

    def _load(self, path: str | os.PathLike[str], strict: bool) -> None:
        self._check_same_call(_CollectiveCall.LOAD)
        checkpoints.load_weights(self._grid, self, self._ties, path, strict=strict)
        self._mark_other_stages()

    def _span(self, name: str, microbatch: int | None = None) -> AbstractContextManager[None]:
        """Return a context that records its block on the timeline, if one is being recorded."""
        return nullcontext() if self._timeline is None else self._timeline.span(name, microbatch)

    def _agree_on_batch(
        self, call: _CollectiveCall, inputs: Message, targets: Message
    ) -> tuple[list[Microbatch], float]:
        """Check that the ranks agree on the call, the batch and the masks, and split the batch.

        Returns this replica's microbatches, and the total loss weight of all replicas' microbatches.
        """
        grid, options = self._grid, self._options
        replicas = 1 if options.per_replica else grid.replicas
        batch = f"the batch of replica {grid.replica}" if options.per_replica else "the batch"
        try:
            with grid.agreement(_explain_difference) as facts:
                loss_weight = None if call is _CollectiveCall.PREDICT else options.loss_weight
                shares = batches.split(inputs, targets, replicas, options.microbatches, loss_weight)
                facts.update({"the call": call.value, batch: self._fingerprint(inputs, targets)})
                facts[f"the weights of {batch}"] = [sum(m.loss_weight for m in share) for share in shares]
                facts.update(self._copies.layout_digests() if call in _TRAINING_CALLS else {})
        except _ParametersDiffer as differing:
            with grid.agreement(layout_mismatch) as facts:
                facts.update(self._copies.layouts())
            raise ValueError(f"the ranks differ in {differing}") from None
        if grid.shards > 1:  # The shards of a stage must draw the same dropout.
            generators.restore(self._device, grid.broadcast(generators.states(self._device), grid.partners()))
        total_weight = sum(sum(facts[key]) for key in sorted(facts) if key.startswith("the weights"))
        if total_weight == 0:
            raise ValueError("the batch has no samples, or all of its targets are ignored")
        return shares[0 if options.per_replica else grid.replica], total_weight

    def _fingerprint(self, inputs: Message, targets: Message) -> str:
        """Summarise a batch, for the ranks to compare.

        The inputs are included only under tensor parallelism, where several ranks read the same inputs.
        """
        return batches.fingerprint(inputs, targets, with_inputs=self._grid.shards > 1)

    def _through_layers(self, x: Message, microbatch: Microbatch) -> Message:
        """Run this stage's layers on the previous stage's output, or on the microbatch's inputs."""
        return self._stage(x)

    def _run(
        self,
        microbatches: list[Microbatch],
        finish: Callable[[Message, Microbatch], Message],
        last_backward: LastBackward,
    ) -> None:
        """Run the microbatches through this stage.

        On the last stage, `finish` turns each output into the tensor to differentiate and that tensor's
        gradient.
        """

        def forward(x: Message, microbatch: Microbatch) -> Message:
            x = microbatch.inputs if self._grid.is_first else x
            x = batches.to_device(x, self._device) if self._inputs_on_host else x
            output = self._through_layers(x, microbatch)
            return finish(output, microbatch) if self._grid.is_last else output

        run_batch(self._grid, microbatches, self._options, forward, self._span, last_backward)

    def _losses(
        self,
        microbatches: list[Microbatch],
        total_weight: float,
        scale: torch.Tensor | None,
        last_backward: LastBackward,
    ) -> list[torch.Tensor]:
        """Run the microbatches, and on the last stage return each one's share of the batch's loss.

        Backward starts from the gradient `scale`, which is None in evaluation.
        """
        losses = []

        def finish(output: Message, microbatch: Microbatch) -> tuple[torch.Tensor, torch.Tensor | None]:
            loss = self._loss_fn(output, batches.to_device(microbatch.targets, self._device))
            if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
                found = (
                    f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
                )
                raise TypeError(f"loss_fn must return a tensor with one element, the mean, but gave {found}")
            if scale is not None and not loss.requires_grad:
                raise RuntimeError("the loss depends on no parameter that requires a gradient")
            share = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
            share = share if self._loss_is_sum else share * (microbatch.loss_weight / total_weight)
            losses.append(share.detach())
            return share, scale

        self._run(microbatches, finish, last_backward)
        return losses

    def _total_loss(self, losses: list[torch.Tensor]) -> torch.Tensor:
        """Return the sum of all ranks' shares of the loss, on every rank."""
        own = [torch.stack(losses).sum().cpu()] if losses else []
        (loss,) = self._grid.reduce(own, _add_optional, sorted(self._grid.ranks(range(self.stages))))
        return loss


def _add_optional(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Add two partial sums. Each is a list of one tensor, or is empty if its ranks computed no loss."""
    return [ours[0] + theirs[0]] if ours and theirs else ours or theirs


def _explain_difference(key: str, one: object, other: object) -> Exception:
    """Return the error for a setting that differs between two ranks, with advice where there is any."""
    if key.startswith("the parameters"):
        return _ParametersDiffer(key)
    advice = ". Make each call on every rank" if key == "the call" else ""
    if key.startswith("the batch"):
        advice = ". Pass inputs and targets on every rank, drawn from a generator that all seed alike"
    return disagreement(key, one, other, advice)
