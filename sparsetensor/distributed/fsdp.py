"""`fully_shard`, which runs PyTorch's FSDP2 over the values of packed parameters."""

import inspect
from itertools import filterfalse
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..compat import ddp_private
from ..model import bare_values, sharded
from ..model.agreement import check_same_patterns
from ..model.swapping import check_swappable, converting
from ..tensor import SparseTensor
from .hook_state import gradient_pattern
from .optimizer_checks import note_sharding

Modules = TypeVar("Modules", nn.Module, list[nn.Module])
_NO_DDP = (
    "fully_shard has sharded this model, so DistributedDataParallel must not wrap it. Under Trainer, pass "
    "TrainingArguments(fsdp=True, fsdp_config={'state_dict_type': 'SHARDED_STATE_DICT'}). Under accelerate, "
    "pass fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type='SHARDED_STATE_DICT'). "
    "Both accept FSDP only on GPUs"
)


def fully_shard(module: Modules, **options: Any) -> Modules:
    """Shard a model with packed parameters, as `torch.distributed.fsdp.fully_shard` shards a dense model.

    Each packed parameter becomes a sharded vector of its kept values, so all-gather and reduce-scatter send
    only the kept values. Call this on every rank, after any tensor parallelism, and before creating the
    optimizer. The model may be packed before or afterwards. An optimizer that was created earlier, or that is
    not elementwise, raises an error at its first step.

    Args:
        module: the module to shard in place, or a list of modules that are gathered together.
        **options: the keyword arguments of PyTorch's function, such as `mesh` and `mp_policy`.

    Returns:
        `module` itself.

    Raises:
        MaskError: on every rank, if the ranks' masks differ.
        NotImplementedError: if an RNN has packed weights.
        RuntimeError: if there is no process group yet.

    Example:
        >>> for block in model.blocks:  # doctest: +SKIP
        ...     st.distributed.fully_shard(block)
        >>> optimizer = torch.optim.AdamW(st.distributed.fully_shard(model).parameters())  # doctest: +SKIP
    """
    from torch.distributed.fsdp import fully_shard as stock_fully_shard
    from torch.distributed.tensor import DTensor

    # A wrong argument raises here, before anything changes.
    inspect.signature(stock_fully_shard).bind(module, **options)
    roots = nn.ModuleList(module if isinstance(module, list) else [module])
    if not dist.is_initialized():
        raise RuntimeError(
            "fully_shard needs a process group: call torch.distributed.init_process_group first"
        )
    if options.get("mesh") is None:
        options["mesh"] = _default_mesh()
    ignored = options.get("ignored_params") or set()
    with converting(roots):
        unsharded: dict[torch.Tensor, str] = {
            parameter: name.partition(".")[2]
            for name, parameter in roots.named_parameters()
            if (not isinstance(parameter, DTensor) or sharded.has_packed_part(parameter))
            and parameter not in ignored
        }
        _check_shardable(roots, unsharded, options["mesh"])
        _record_specs(roots, ignored)
        for parameter in unsharded:
            if sharded.has_packed_part(parameter):
                bare_values.strip_shard(parameter, multiple=options["mesh"].size())
        for owner in roots.modules():
            for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
                if parameter in unsharded:
                    bare_values.strip(owner, name)
    for root in roots:
        root.register_load_state_dict_pre_hook(bare_values.check_checkpoint)
        bare_values.sharded_roots.add(root)
        ddp_private.refuse_ddp(root, _NO_DDP)
    before = set(roots.parameters())
    stock_fully_shard(module, **options)
    note_sharding("fully_shard", before - set(roots.parameters()))
    return module


def _record_specs(roots: nn.Module, ignored: set[nn.Parameter]) -> None:
    """Record how tensor parallelism has cut each parameter, which FSDP2's own DTensors no longer show."""
    from ..compat.fsdp_private import is_managed
    from ..model.dtensors import ShardSpec

    for owner in filterfalse(is_managed, roots.modules()):
        specs = bare_values.specs_under_fsdp(owner)
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
            if name not in specs and parameter not in ignored:
                is_cut = sharded.is_shard(parameter) and parameter.device_mesh.ndim == 1
                specs[name] = ShardSpec.of(parameter) if is_cut else None  # type: ignore[arg-type]


def _default_mesh() -> DeviceMesh:
    """Return the mesh over all ranks that PyTorch's `fully_shard` would create.

    Creating the mesh selects this rank's GPU, if the user has not done so. So it must come before any
    collective, or every rank would use the first GPU, which NCCL refuses.
    """
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    return init_device_mesh(device.type, (dist.get_world_size(),))


def _check_shardable(roots: nn.Module, parameters: dict[torch.Tensor, str], mesh: DeviceMesh) -> None:
    """Raise, before anything has changed, if these parameters cannot be sharded. This is a collective."""
    packed: dict[torch.Tensor, str] = {
        p: name for p, name in parameters.items() if isinstance(sharded.local_part(p), SparseTensor)
    }
    check_swappable((name, parameter) for parameter, name in packed.items())
    for rnn in (module for module in roots.modules() if isinstance(module, nn.RNNBase)):
        if not packed.keys().isdisjoint(rnn.parameters()):
            raise NotImplementedError(
                f"fully_shard cannot shard the packed weights of an {type(rnn).__name__}, which keeps its "
                "own list of them: leave them dense, or use DistributedDataParallel"
            )
    if parameters:
        tensors = list(map(sharded.local_part, parameters))
        for group in mesh.get_all_groups():
            check_same_patterns(tensors, [gradient_pattern(tensor) for tensor in tensors], group)
