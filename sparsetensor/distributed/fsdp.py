"""FSDP2 over packed values."""

import inspect
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from ..model import bare_values
from ..model.swapping import check_swappable, converting
from ..tensor import SparseTensor
from .agreement import check_same_patterns
from .hook_state import pattern_of

Modules = TypeVar("Modules", nn.Module, list[nn.Module])


def fully_shard(module: Modules, **options: Any) -> Modules:
    """`torch.distributed.fsdp.fully_shard`, with the same arguments, for a model with packed parameters.

    Each becomes a sharded vector of its kept values, so all-gather and reduce-scatter carry only those.
    Call it on every rank, after `sparsify` and before making the optimizer.

    Raises:
        MaskError: on every rank, if the ranks' masks differ.
    """
    from torch.distributed.fsdp import fully_shard as stock
    from torch.distributed.tensor import DTensor

    inspect.signature(stock).bind(module, **options)  # A wrong argument raises before anything changes.
    roots = nn.ModuleList(module if isinstance(module, list) else [module])
    if not dist.is_initialized():
        raise RuntimeError(
            "fully_shard needs a process group: call torch.distributed.init_process_group first"
        )
    ignored = options.get("ignored_params") or set()
    with converting(roots):
        ours = {
            parameter: name.partition(".")[2]
            for name, parameter in roots.named_parameters()
            if not isinstance(parameter, DTensor) and parameter not in ignored
        }
        _check(roots, ours, options.get("mesh"))
        for owner in roots.modules():
            for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
                if parameter in ours:
                    bare_values.strip(owner, name)
    return stock(module, **options)  # type: ignore[return-value]


def _check(roots: nn.Module, parameters: dict[nn.Parameter, str], mesh: Any) -> None:
    packed: dict[Any, str] = {p: name for p, name in parameters.items() if isinstance(p, SparseTensor)}
    check_swappable((name, parameter) for parameter, name in packed.items())
    for rnn in (module for module in roots.modules() if isinstance(module, nn.RNNBase)):
        if not packed.keys().isdisjoint(rnn.parameters()):
            raise NotImplementedError(
                f"fully_shard cannot shard the packed weights of an {type(rnn).__name__}, which keeps its "
                "own list of them: leave them dense, or use DistributedDataParallel"
            )
    if parameters:
        tensors = list(parameters)
        for group in [None] if mesh is None else mesh.get_all_groups():
            check_same_patterns(tensors, [pattern_of(tensor) for tensor in tensors], group)
