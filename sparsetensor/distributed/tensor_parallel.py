"""Styles for PyTorch's `parallelize_module` under which each rank's shard of a weight stays packed.

A packed parameter becomes a DTensor whose local tensor is a `SparseTensor`. `tensor/cutting.py` cuts this
shard from the packed weight a band of rows at a time, so the whole weight is never dense. Optimizers and
gradient clipping reach the shard through DTensor's own rules. The layer's product does not, because those
rules would make the weight's gradient dense: see `local_products.py`.

If `fully_shard` is applied as well, the values of each shard are padded to one length and stacked as a
DTensor: see `model/bare_values.py`.
"""

from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_module, parallel

from ..compat.torch_private import HookKind, set_first_hook
from ..model import dtensors
from ..model.agreement import check_same_patterns
from ..model.dtensors import ShardSpec
from ..tensor import SparseTensor, raw
from .hook_state import gradient_pattern
from .local_products import forward_on_parts
from .optimizer_checks import note_sharding

# A parameter that has been sharded gets this attribute, which holds the DTensor that replaced it. A layer
# that is tied to the parameter reuses that DTensor.
_SUCCESSOR = "_sharded_as"


class ColwiseParallel(parallel.ColwiseParallel):
    """Shards the output features of a Linear or an Embedding, like PyTorch's style of this name.

    Each rank's shard of a packed weight, of its gradient and of its optimizer state stays packed.

    Args:
        input_layouts: the placement of the input. By default, replicated.
        output_layouts: the placement of the output. By default, sharded along its last dimension.
        use_local_output: whether to return this rank's part as a plain tensor, rather than a DTensor.

    Example:
        >>> plan = {"up": st.distributed.ColwiseParallel(), "down": st.distributed.RowwiseParallel()}
        >>> parallelize_module(model, mesh, plan)  # doctest: +SKIP
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        weight = Shard(1) if isinstance(module, nn.Embedding) else Shard(0)
        return _shard_layer(self, module, device_mesh, {"weight": weight, "bias": Shard(0)})


class RowwiseParallel(parallel.RowwiseParallel):
    """Shards a Linear's input features, or an Embedding's rows, like PyTorch's style of this name.

    Each rank's shard of a packed weight, of its gradient and of its optimizer state stays packed.

    Args:
        input_layouts: the placement of the input. By default, sharded along its last dimension, so an
            Embedding needs `Replicate()`.
        output_layouts: the placement of the summed output. By default, replicated.
        use_local_output: whether to return this rank's part as a plain tensor, rather than a DTensor.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        weight = Shard(0) if isinstance(module, nn.Embedding) else Shard(1)
        return _shard_layer(self, module, device_mesh, {"weight": weight, "bias": Replicate()})


def check_layer(layer: nn.Module, mesh: DeviceMesh) -> None:
    """Raise unless the two styles can shard this layer over this mesh."""
    if mesh.ndim != 1:
        raise ValueError(
            f"tensor parallelism takes a mesh of one dimension, such as mesh['tp'], not {mesh.ndim}"
        )
    own = dict(layer.named_parameters(recurse=False))
    if not isinstance(layer, nn.Linear | nn.Embedding) or "weight" not in own:
        raise NotImplementedError(
            "only an nn.Linear or an nn.Embedding with a plain weight can be sharded, not this "
            f"{type(layer).__name__}"
        )
    if isinstance(own["weight"], DTensor):
        raise ValueError(
            f"this {type(layer).__name__} is sharded already: apply one style, before fully_shard"
        )
    if isinstance(layer, nn.Embedding) and (layer.max_norm or layer.scale_grad_by_freq or layer.sparse):
        raise NotImplementedError(
            "an Embedding with max_norm, scale_grad_by_freq or sparse cannot be sharded"
        )


def _shard_layer(
    style: ColwiseParallel | RowwiseParallel,
    layer: nn.Module,
    mesh: DeviceMesh,
    placements: dict[str, Placement],
) -> nn.Module:
    check_layer(layer, mesh)
    _distribute_parameters(layer, mesh, placements, style.src_data_rank)
    (given,), (wanted,) = style.input_layouts, style.output_layouts
    layer.forward = partial(forward_on_parts, layer.forward, wanted)
    prepare_output = partial(_prepared_output, wanted, style.use_local_output)
    return distribute_module(layer, mesh, None, partial(_prepared_input, given), prepare_output)


def _prepared_input(layout: Placement, layer: nn.Module, inputs: tuple[Any, ...], mesh: DeviceMesh) -> Any:
    x, *others = inputs
    if isinstance(x, DTensor):
        return inputs
    if isinstance(layer, nn.Linear) and layout in (Shard(-1), Shard(x.ndim - 1)):
        # The ranks may have different numbers of features, so only the layer knows their sum.
        whole = torch.Size([*x.shape[:-1], layer.in_features])
        return ShardSpec(mesh, Shard(x.ndim - 1), whole).tensor(x.contiguous()), *others
    return DTensor.from_local(x, mesh, [layout]), *others


def _prepared_output(
    layout: Placement, is_local: bool, layer: nn.Module, out: DTensor, mesh: DeviceMesh
) -> Any:
    layout = Shard(layout.dim % out.ndim) if isinstance(layout, Shard) else layout
    out = out if out.placements == (layout,) else out.redistribute(placements=[layout])
    return out.to_local() if is_local else out


def replicate(module: nn.Module, mesh: DeviceMesh, source: int | None, *, sums_gradients: bool) -> None:
    """Make the module's own parameters replicated DTensors. Its `forward` still sees plain tensors.

    PyTorch's gradient clipping and foreach optimizers refuse a mix of DTensors and plain tensors, so all of a
    model's parameters should be DTensors.

    Args:
        module, mesh: the module, and the one-dimensional mesh over which to replicate it.
        source: the rank in the mesh whose values all ranks copy, or None if each rank keeps its own values.
        sums_gradients: whether to sum the gradients over the ranks. This is needed if the ranks give the
            module different inputs, such as different attention heads.
    """
    names = [name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]
    _distribute_parameters(module, mesh, {}, source)
    # These are hooks, since transformers resets a norm's `forward` whenever the model changes its mode.
    module.register_forward_pre_hook(partial(_show_whole_parameters, names, sums_gradients))
    module.register_forward_hook(partial(_hide_whole_parameters, names), prepend=True, always_call=True)


@torch.compiler.disable
def _show_whole_parameters(names: list[str], sums: bool, module: nn.Module, inputs: object) -> None:
    # An attribute of the instance hides the registered parameter of that name.
    for name in names:
        vars(module)[name] = dtensors.differentiable_local(getattr(module, name), sums_gradients=sums)


@torch.compiler.disable
def _hide_whole_parameters(names: list[str], module: nn.Module, inputs: object, output: object) -> None:
    for name in names:
        vars(module).pop(name, None)


@torch.no_grad()
def _distribute_parameters(
    module: nn.Module, mesh: DeviceMesh, placements: dict[str, Placement], source: int | None
) -> None:
    """Replace the module's own parameters with DTensors. After an error, none has been replaced.

    Parameters that `placements` does not name are replicated.
    """
    old = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    new = {
        name: _distributed(
            parameter, ShardSpec(mesh, placements.get(name, Replicate()), parameter.shape), source
        )
        for name, parameter in old.items()
    }
    note_sharding("tensor parallelism", old.values())
    for name, parameter in old.items():
        setattr(parameter, _SUCCESSOR, new[name])
        set_first_hook(parameter, HookKind.GRADIENT, _refuse_gradient)
        module.register_parameter(name, None)  # A DTensor may not replace a packed parameter directly.
        module.register_parameter(name, new[name])


def _distributed(parameter: torch.Tensor, spread: ShardSpec, source: int | None) -> nn.Parameter:
    if (successor := getattr(parameter, _SUCCESSOR, None)) is not None:
        if ShardSpec.of(successor) != spread:
            raise ValueError(
                f"this parameter is tied to one with the placement {successor.placements[0]!r}, not "
                f"{spread.placement!r}: use ColwiseParallel for a head, and RowwiseParallel for its embedding"
            )
        return successor  # type: ignore[no-any-return]
    whole = parameter.detach()
    if source is not None and not whole.is_meta:
        whole = _from_source(whole, spread.mesh, source)
    local = spread.own_part(whole)
    local = local if local.is_meta else local.to(spread.mesh.device_type)
    if isinstance(local, SparseTensor) and isinstance(parameter, SparseTensor):
        raw.set_name(local, raw.name(parameter))
    return dtensors.new_parameter(spread, local, requires_grad=parameter.requires_grad)


def _from_source(tensor: torch.Tensor, mesh: DeviceMesh, source: int) -> torch.Tensor:
    """Broadcast the tensor from rank `source` of the mesh. All ranks must have the same mask."""
    check_same_patterns([tensor], [gradient_pattern(tensor)], mesh.get_group())
    tensor = tensor.to(mesh.device_type).contiguous()
    values = (raw.values(tensor) if isinstance(tensor, SparseTensor) else tensor).clone()
    dist.broadcast(values, group=mesh.get_group(), group_src=source)
    if isinstance(tensor, SparseTensor):
        return raw.with_values(tensor, values)
    return values


def _refuse_gradient(grad: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        f"a parameter of shape {tuple(grad.shape)} has been sharded in one layer, and is still used whole by "
        "another that was tied to it, so the two would drift apart: give both layers a style"
    )
