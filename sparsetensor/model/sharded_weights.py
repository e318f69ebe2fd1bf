"""The `Weight`s of a model under tensor parallelism, FSDP2, or both.

Both kinds work alike. One tensor at a time is gathered, still packed, and converted as in one process. Each
rank then keeps its part of the result. That tensor may be the weight, its gradient or a part of its optimizer
state. FSDP2 cuts the new values into equal parts, so its shards are balanced after every change.

`torch.distributed.tensor` is slow to import, so import this module only once a DTensor has been seen.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

from ..compat.fsdp_private import FsdpSlot, fsdp_slots, is_managed
from ..errors import MaskError
from ..tensor import SparseTensor, raw
from ..tensor.geometry import format_strides
from ..tensor.parameter import observe_gradient
from ..tensor.pattern import Pattern
from ..tensor.subclass import repack
from . import bare_values, dtensors
from .bare_values import PackingInfo
from .dtensors import ShardSpec, local_of
from .flat_state import MASK_DIGEST_KEY
from .local_parts import spread_like
from .swapping import check_swappable, make_plain
from .weight import Observer, StateEdit, Weight, kept_values, stand_in


class Part(NamedTuple):
    """This rank's part of a whole tensor.

    For a packed tensor under FSDP2, `local` is a plain tensor with this rank's share of the values, and
    `info` holds the mask and the shape that are needed to rebuild the packed tensor.
    """

    local: torch.Tensor
    info: PackingInfo | None = None


class ShardedWeight(Weight):
    """A parameter that tensor parallelism has made a DTensor. `spec` says how it is cut."""

    parameter: DTensor

    def __init__(self, name: str, parameter: DTensor, spec: ShardSpec | None) -> None:
        super().__init__(name, parameter)
        self.spec, mesh = spec, parameter.device_mesh
        self._is_divided = [not placement.is_replicate() for placement in parameter.placements]
        self.groups = [mesh.get_group(dim) for dim, divided in enumerate(self._is_divided) if divided]

    @property
    def stride(self) -> tuple[int, ...]:
        return tuple(format_strides(self.shape, torch.contiguous_format))

    @property
    def device(self) -> torch.device:
        return torch.empty(0, device=self.parameter.device_mesh.device_type).device

    @property
    def is_packed(self) -> bool:
        return isinstance(local_of(self.parameter), SparseTensor)

    def stand_in(self) -> torch.Tensor:
        return stand_in(self.shape, self.parameter.dtype, "meta" if self.parameter.is_meta else self.device)

    def gathered(self) -> torch.Tensor:
        return self._gather(self.parameter)

    def own_values(self) -> torch.Tensor:
        return kept_values(local_of(self.parameter))

    def divide(self, whole: torch.Tensor) -> torch.Tensor:
        placements = [Shard(0) if divided else Replicate() for divided in self._is_divided]
        return distribute_tensor(whole, self.parameter.device_mesh, placements, src_data_rank=None)

    def check_can_change(self, optimizers: Sequence[Optimizer]) -> None:
        if self.parameter.is_meta or not isinstance(local_of(self.parameter), SparseTensor):
            check_swappable([(self.name, self.parameter)])
        super().check_can_change(optimizers)
        for state in self._states(optimizers):
            is_ordinary = all(_is_scalar(value) or self._is_per_entry(value) for value in state.values())
            if not (is_ordinary or MASK_DIGEST_KEY in state):
                raise MaskError(
                    f"the optimizer's state for the sharded {self.name!r} does not have one plain number for "
                    "each entry, so it cannot follow a new mask. Nothing has changed. Change masks under an "
                    "optimizer with ordinary state, or run an 8-bit optimizer with "
                    "sparsetensor.optim.OnValues"
                )

    def change_mask(self, pattern: Pattern, stride: Sequence[int], optimizers: Sequence[Optimizer]) -> None:
        convert = partial(repack, pattern=pattern, stride=stride)
        self._fill(self._cut(convert(self.gathered())), optimizers, convert)

    def assign(self, whole: torch.Tensor) -> None:
        self._fill(self._cut(whole))

    def prepare_load(self, whole: torch.Tensor) -> Callable[[], None]:
        """Keep this rank's part of a checkpoint's tensor, and return a function that then loads the part."""
        if self.parameter.is_meta or (isinstance(whole, SparseTensor) and not self.is_packed):
            check_swappable([(self.name, self.parameter)])
        return partial(self._fill, self._cut(whole.to(self.device, self.parameter.dtype)))

    def _cut(self, whole: torch.Tensor) -> Part:
        """Return this rank's part of new contents for the parameter, for `_fill`."""
        return Part(self._tensor_parallel_part(whole))

    def _fill(
        self,
        part: Part,
        optimizers: Sequence[Optimizer] = (),
        convert: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        """Give the parameter new contents. `convert` gives a whole gradient or state tensor the new mask."""
        # Each entry is a dict, one of its keys, and this rank's new part of the tensor under that key.
        converted: list[tuple[dict[str, Any], str, torch.Tensor]] = []
        gradient = {"grad": self.parameter.grad if convert else None}
        with self.state_as_floats(optimizers) if convert else nullcontext():
            for state in [gradient, *self._states(optimizers)] if convert else []:
                for key, old in state.items():
                    if convert and self._is_per_entry(old):
                        converted.append((state, key, self._own_part(convert(self._gather(old)), part.info)))
                        state[key] = None  # The old tensor is freed before the next one is gathered.
            self.parameter.grad = None
            self._replace_contents(part)
            for state, key, local in converted:
                state[key] = spread_like(self.parameter, local)
        self.parameter.grad = gradient["grad"]

    def edit_state(self, optimizer: Optimizer, keys: Collection[str], edit: StateEdit) -> None:
        state = optimizer.state.get(self.parameter, {})
        for key, old in state.items():
            if key in keys and self._is_per_entry(old):
                edit(key, kept_values(whole := self._gather(old)))
                state[key] = spread_like(self.parameter, self._own_part(whole, self._info))

    @property
    def own_pattern(self) -> Pattern:
        return raw.pattern(local_of(self.parameter))  # type: ignore[arg-type]

    def observe_gradient(self, observer: Observer | None) -> None:
        observe_gradient(local_of(self.parameter), observer)  # type: ignore[arg-type]

    def pad_to_whole(self, own: torch.Tensor) -> torch.Tensor:
        if self.spec is None or self.spec.dim is None:
            return own
        start, stop = self.spec.bounds()
        whole = own.new_zeros(self.shape)
        place = whole.narrow(self.spec.dim, start, stop - start)
        place.copy_(own.view(place.shape))
        return whole.view(-1)

    def _states(self, optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
        """Return the parameter's state in these optimizers, and in any other that has stepped since sharding.

        All of this state must follow a new mask, or it would no longer line up with FSDP2's vector of values.
        If the new mask kept the same number of values, that mismatch would raise no error.
        """
        states = (optimizer.state.get(self.parameter) for optimizer in (*optimizers, *bare_values.optimizers))
        return list({id(state): state for state in states if state}.values())

    def _is_per_entry(self, value: object) -> bool:
        """Return whether this is a gradient or a state tensor that is laid out like the parameter."""
        return (
            isinstance(value, DTensor)
            and (value.shape, value.placements) == (self.parameter.shape, self.parameter.placements)
            and type(local_of(value)) in (torch.Tensor, SparseTensor)
        )

    def _tensor_parallel_part(self, whole: torch.Tensor) -> torch.Tensor:
        part = whole if self.spec is None else self.spec.own_part(whole)
        if isinstance(part, SparseTensor):
            raw.set_name(part, self.name)
        return part

    # `FsdpWeight` overrides the members below.

    @property
    def _info(self) -> PackingInfo | None:
        return None

    def _gather(self, tensor: DTensor) -> torch.Tensor:
        """Return the whole of a tensor that is laid out like the parameter."""
        return ShardSpec.of(tensor).gathered(local_of(tensor))

    def _own_part(self, whole: torch.Tensor, info: PackingInfo | None) -> torch.Tensor:
        """Return this rank's part of a whole tensor whose mask `info` describes."""
        return self._tensor_parallel_part(whole)

    def _replace_contents(self, part: Part) -> None:
        dtensors.fill(self.parameter, part.local)


class FsdpWeight(ShardedWeight):
    """A parameter that FSDP2 shards. If tensor parallelism has cut it first, `spec` says how.

    Args:
        name: the parameter's name.
        slot: its place in FSDP2.
        owners: each module that holds it, with its name there.
    """

    def __init__(self, name: str, slot: FsdpSlot, owners: list[tuple[nn.Module, str]]) -> None:
        module, attribute = owners[0]
        super().__init__(name, slot.parameter, bare_values.specs_under_fsdp(module).get(attribute))
        self._slot, self._owners = slot, owners
        # The mesh's dimensions are those of any replicas, of FSDP2, and of any tensor parallelism.
        mesh = self.parameter.device_mesh
        self._data_groups = [mesh.get_group(dim) for dim in range(mesh.ndim - (self.spec is not None))]
        self._group = self._data_groups[-1]

    @property
    def _info(self) -> PackingInfo | None:
        module, attribute = self._owners[0]
        return bare_values.packing_infos_of(module).get(attribute)

    @property
    def shape(self) -> torch.Size:
        return (self.spec or self._info or self.parameter).shape

    @property
    def stride(self) -> tuple[int, ...]:
        return super().stride if self.spec or self._info is None else self._info.stride

    @property
    def is_packed(self) -> bool:
        return self._info is not None

    def own_values(self) -> torch.Tensor:
        values = super().own_values()
        if self._info is None:
            return values
        start = self._group.rank() * self._rows_per_rank(self._info.length)
        return values[: max(0, self._info.pattern.nnz - start)]  # The background and the padding come last.

    def check_can_change(self, optimizers: Sequence[Optimizer]) -> None:
        module, _ = self._owners[0]
        if isinstance(module, nn.RNNBase):
            raise NotImplementedError(f"the weights of an {type(module).__name__} cannot change under FSDP2")
        check_swappable([(self.name, self.parameter)])
        if self._slot.is_accumulating:
            raise RuntimeError(
                f"FSDP2 is still accumulating the gradient of {self.name!r}: change masks between steps"
            )
        super().check_can_change(optimizers)

    def prepare_load(self, whole: torch.Tensor) -> Callable[[], None]:
        """Like the base's method, but any optimizer state follows the checkpoint's mask."""
        check_swappable([(self.name, self.parameter)])
        whole = whole.to(self.device, self.parameter.dtype)
        if self.is_packed and not isinstance(whole, SparseTensor):
            whole = self.gathered().copy_(whole)  # The mask stays, as it does in one process.
        part = self._cut(whole)
        if not isinstance(whole, SparseTensor) or _same_mask(part.info, self._info):
            return partial(self._fill, part)
        self.check_can_change(optimizers=[])
        return partial(
            self._fill, part, convert=partial(repack, pattern=raw.pattern(whole), stride=whole.stride())
        )

    def _cut(self, whole: torch.Tensor) -> Part:
        part = self._tensor_parallel_part(whole)
        if not isinstance(part, SparseTensor):
            return Part(self._shard(part, self._slot.dim))
        info = PackingInfo.of(part, self.spec, multiple=self._group.size())
        return Part(self._shard(info.bare(part), dim=0), info)

    @property
    def own_pattern(self) -> Pattern:
        assert self._info is not None
        return self._info.pattern

    @property
    def gradient_groups(self) -> Sequence["dist.ProcessGroup"]:
        return self._data_groups

    def observe_gradient(self, observer: Observer | None) -> None:
        for module, attribute in self._owners:
            infos = bare_values.packing_infos_of(module)
            infos[attribute] = infos[attribute]._replace(observer=observer)

    def _gather(self, tensor: DTensor) -> torch.Tensor:
        dim, info = self._slot.dim, self._info
        length = self._unsharded_shape(info)[dim]
        own, rows = local_of(tensor).movedim(dim, 0), self._rows_per_rank(length)
        buffer = own.new_empty(rows * self._group.size(), *own.shape[1:], device=self.device)
        for rank, place in enumerate(buffer.split(rows) if rows else ()):
            if rank == self._group.rank():
                place[: len(own)] = own
            # An all-gather over gloo would hold a second copy of the buffer.
            dist.broadcast(place, group=self._group, group_src=rank)
        part = buffer[:length].movedim(0, dim).contiguous()
        part = part if info is None else info.tensor(part)
        return part if self.spec is None else self.spec.gathered(part)

    def _own_part(self, whole: torch.Tensor, info: PackingInfo | None) -> torch.Tensor:
        part = self._tensor_parallel_part(whole)
        assert info is not None and isinstance(part, SparseTensor)
        return self._shard(info.bare(part), dim=0)

    def _replace_contents(self, part: Part) -> None:
        def refill() -> None:
            make_plain(self.parameter, self._slot.distributed(part.local))

        info = part.info
        unsharded = torch.empty(self._unsharded_shape(info), dtype=part.local.dtype, device="meta")
        if self.spec is not None:
            unsharded = self.spec.tensor(unsharded) if info is None else self.spec.stacked(unsharded)
        self._slot.resize(unsharded, self._slot.dim if info is None else 0, refill)
        if info is not None:
            # A pruner may be waiting for this weight's next gradient.
            info = info._replace(observer=self._info and self._info.observer)
            for module, attribute in self._owners:
                bare_values.set_packing_info(module, attribute, info, self.device)

    def _unsharded_shape(self, info: PackingInfo | None) -> list[int]:
        """Return the shape that FSDP2 gathers, for a parameter that is dense, or that `info` describes."""
        if info is not None:
            return [info.length] + [1] * (len(info.shape) - 1)
        shape = list(self.shape)
        if self.spec is not None and self.spec.dim is not None:
            start, stop = self.spec.bounds()
            shape[self.spec.dim] = stop - start
        return shape

    def _rows_per_rank(self, rows: int) -> int:
        return -(-rows // self._group.size())

    def _shard(self, unsharded: torch.Tensor, dim: int) -> torch.Tensor:
        """Return a copy of this rank's rows, on the device where FSDP2 keeps shards."""
        length = unsharded.shape[dim]
        start = min(length, self._group.rank() * self._rows_per_rank(length))
        own = unsharded.narrow(dim, start, min(self._rows_per_rank(length), length - start))
        device = "cpu" if self._slot.offloads else self.device
        return own.to(device, memory_format=torch.contiguous_format, copy=True)


class StockFsdpWeight(ShardedWeight):
    """A parameter that PyTorch's own `fully_shard` has sharded. It can be read, but not changed."""

    def gathered(self) -> torch.Tensor:
        with torch.no_grad():
            return self.parameter.full_tensor()

    def check_can_change(self, optimizers: Sequence[Optimizer]) -> NoReturn:
        raise MaskError(
            f"PyTorch's own fully_shard has sharded {self.name!r}, so this library cannot change it. Shard "
            "the model with sparsetensor.distributed.fully_shard, which takes the same arguments"
        )

    def _cut(self, whole: torch.Tensor) -> Part:
        self.check_can_change(optimizers=[])


def _same_mask(one: PackingInfo | None, other: PackingInfo | None) -> bool:
    """Return whether both describe one mask. All ranks of tensor parallelism get the same answer."""
    return bool(
        one and other and (one.digest or one.pattern.digest) == (other.digest or other.pattern.digest)
    )


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def sharded_weights(model: nn.Module) -> dict[int, ShardedWeight]:
    """Return a `Weight` for each of the model's parameters that is a DTensor, by the parameter's id."""
    # The model may be part of a larger one, which then holds its FSDP2 state and may share its parameters.
    parents = (root for root in bare_values.sharded_roots if any(part is model for part in root.modules()))
    scope = nn.ModuleList([model, *parents])
    slots = {id(slot.parameter): slot for slot in fsdp_slots(scope)}
    owners = defaultdict(list)
    for module in scope.modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[id(parameter)].append((module, attribute))

    def weight_of(name: str, parameter: DTensor) -> ShardedWeight:
        module, attribute = owners[id(parameter)][0]
        if id(parameter) in slots and attribute in bare_values.specs_under_fsdp(module):
            return FsdpWeight(name, slots[id(parameter)], owners[id(parameter)])
        if is_managed(module) and not isinstance(local_of(parameter), SparseTensor):
            return StockFsdpWeight(name, parameter, None)
        return ShardedWeight(name, parameter, ShardSpec.of(parameter))

    return {id(p): weight_of(name, p) for name, p in model.named_parameters() if isinstance(p, DTensor)}
