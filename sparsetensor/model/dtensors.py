"""Parameters under tensor parallelism: DTensors on a one-dimensional mesh, whose local shard may be packed.

`torch.distributed.tensor` is slow to import, so import this module only once a DTensor has been seen.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

from ..compat.torch_private import AutogradContext, HookKind, no_torch_function, set_first_hook
from ..tensor import SparseTensor, raw
from ..tensor.cutting import cut, join
from ..tensor.geometry import format_strides
from ..tensor.parameter import as_gradient, change_mask, gradient_observer
from ..tensor.pattern import Pattern
from .swapping import make_plain


class ShardSpec(NamedTuple):
    """How a tensor of this shape is distributed over a mesh: sharded as by `torch.chunk`, or replicated."""

    mesh: DeviceMesh
    placement: Placement
    shape: torch.Size

    @staticmethod
    def of(tensor: DTensor) -> "ShardSpec":
        (placement,) = tensor.placements
        return ShardSpec(tensor.device_mesh, placement, tensor.shape)

    @property
    def dim(self) -> int | None:
        """The sharded dimension, or None if the tensor is not sharded."""
        return self.placement.dim % len(self.shape) if isinstance(self.placement, Shard) else None

    def bounds(self, rank: int | None = None) -> tuple[int, int]:
        """Return where a rank's part starts and stops along `dim`. By default, this rank's."""
        assert self.dim is not None
        rank, length = self.mesh.get_local_rank() if rank is None else rank, self.shape[self.dim]
        step = -(-length // self.mesh.size())
        return min(rank * step, length), min((rank + 1) * step, length)

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        """Return this rank's part of the whole tensor, contiguous and on the same device."""
        return whole.detach().contiguous() if self.dim is None else cut(whole, self.dim, *self.bounds())

    def tensor(self, local: torch.Tensor) -> DTensor:
        """Return the DTensor whose local shard on this rank is `local`. This is differentiable."""
        stride = format_strides(self.shape, torch.contiguous_format)
        return DTensor.from_local(local, self.mesh, [self.placement], shape=self.shape, stride=tuple(stride))

    def stacked(self, local: torch.Tensor) -> DTensor:
        """Return a DTensor that concatenates the ranks' equally long tensors, unless `dim` is None."""
        return DTensor.from_local(local, self.mesh, [self.placement if self.dim is None else Shard(0)])

    def gathered(self, local: torch.Tensor) -> torch.Tensor:
        """Return the whole tensor, which is packed if the parts are. This is a collective."""
        if self.dim is None:
            return local
        if not isinstance(local, SparseTensor):
            return self.tensor(local).full_tensor()
        bitmasks = self.from_each_rank(raw.pattern(local).to_bitmask())
        parts: list[torch.Tensor] = []
        for rank, values in enumerate(self.from_each_rank(raw.values(local))):
            start, stop = self.bounds(rank)
            shape = torch.Size([*self.shape[: self.dim], stop - start, *self.shape[self.dim + 1 :]])
            pattern = Pattern.from_bitmask(bitmasks[rank], shape.numel()).to(values.device)
            parts.append(raw.assemble(pattern, values, shape, format_strides(shape, torch.contiguous_format)))
        return join(parts, self.dim)

    def from_each_rank(self, vector: torch.Tensor) -> list[torch.Tensor]:
        """Return every rank's vector on this one's device, whatever their lengths. This is a collective."""
        group, device = self.mesh.get_group(), torch.device(self.mesh.device_type)
        lengths = torch.zeros(self.mesh.size(), dtype=torch.int64, device=device)
        lengths[self.mesh.get_local_rank()] = len(vector)
        dist.all_reduce(lengths, group=group)
        vectors = []
        for rank, length in enumerate(lengths.tolist()):
            is_own = rank == self.mesh.get_local_rank()
            buffer = vector.to(device) if is_own else vector.new_empty(length, device=device)
            dist.broadcast(buffer, group=group, group_src=rank)
            vectors.append(buffer.to(vector.device))
        return vectors


def local_of(tensor: DTensor) -> torch.Tensor:
    """Return an alias of this rank's part, outside autograd."""
    with torch.no_grad():
        return tensor.to_local().detach()


def new_parameter(spec: ShardSpec, local: torch.Tensor, *, requires_grad: bool) -> nn.Parameter:
    """Make a parameter of which this rank holds `local`."""
    parameter = nn.Parameter(spec.tensor(local.detach()), requires_grad)
    _keep_mask(parameter)  # type: ignore[arg-type]
    return parameter


def fill(parameter: DTensor, local: torch.Tensor) -> None:
    """Copy `local` into the parameter's local shard in place, together with its mask if it is packed."""
    old = local_of(parameter)
    if parameter.is_meta or (isinstance(local, SparseTensor) and not isinstance(old, SparseTensor)):
        parameter.grad = None
        make_plain(parameter, ShardSpec.of(parameter).tensor(local))
        _keep_mask(parameter)
    elif isinstance(local, SparseTensor) and isinstance(old, SparseTensor):
        change_mask(old, local)
        torch.autograd.graph.increment_version(parameter)
        _repack_gradient(parameter)
    else:
        old.copy_(local)


def _keep_mask(parameter: DTensor) -> None:
    """Lock the mask of the local shard, and hook the gradient so that it is sharded and packed alike."""
    local = local_of(parameter)
    if isinstance(local, SparseTensor):
        nn.Parameter(local, parameter.requires_grad)  # This locks the storage, which all aliases share.
    # Only a packed alias follows the parameter's storage, and so keeps no old memory alive.
    like = local if isinstance(local, SparseTensor) else None
    set_first_hook(parameter, HookKind.GRADIENT, partial(_gradient_like, ShardSpec.of(parameter), like))
    set_first_hook(parameter, HookKind.AFTER_ACCUMULATION, _repack_gradient)


def _gradient_like(spec: ShardSpec, like: torch.Tensor | None, grad: DTensor | None) -> DTensor | None:
    """Return the gradient with the placement of `spec`, and packed with the mask of `like`."""
    if grad is None:
        return None
    if grad.placements != (spec.placement,):
        grad = grad.redistribute(placements=[spec.placement])
    if not isinstance(like, SparseTensor):
        return grad
    local = grad.to_local()
    with no_torch_function():
        masked = as_gradient(like, local)
    return grad if masked is local else spec.tensor(masked)


def _repack_gradient(parameter: DTensor) -> None:
    """Pack whatever a user's hook, a copy made by autograd, or a change of mask has left in `.grad`."""
    if isinstance(parameter.grad, DTensor) and isinstance(local := local_of(parameter), SparseTensor):
        parameter.grad = _gradient_like(ShardSpec.of(parameter), local, parameter.grad)


class _Local(torch.autograd.Function):
    """Returns a parameter's local shard. Backward packs the gradient, and may sum it over the ranks."""

    @staticmethod
    def forward(ctx: AutogradContext, parameter: DTensor, sums_gradients: bool) -> torch.Tensor:
        ctx.spec, ctx.like, ctx.sums = ShardSpec.of(parameter), local_of(parameter), sums_gradients
        return local_of(parameter)

    @staticmethod
    def backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[DTensor | None, None]:  # type: ignore[override]
        if isinstance(ctx.like, SparseTensor) and (observer := gradient_observer(ctx.like)) is not None:
            observer(grad.to_dense())
        spec = ctx.spec._replace(placement=Partial()) if ctx.sums else ctx.spec
        return _gradient_like(ctx.spec, ctx.like, spec.tensor(grad.contiguous())), None


def differentiable_local(parameter: DTensor, *, sums_gradients: bool = False) -> torch.Tensor:
    """Return this rank's part of the parameter, as a tensor through which its gradient flows.

    Args:
        parameter: a DTensor on a one-dimensional mesh.
        sums_gradients: whether to sum the gradient over the ranks, which is needed if each rank applies the
            whole parameter to different inputs.
    """
    local: torch.Tensor = _Local.apply(parameter, sums_gradients)
    if isinstance(local, SparseTensor):
        vars(local)["_is_param"] = True  # Its gradient will be masked, so the shortcuts apply.
    return local
