"""What the callbacks for Trainer and Lightning log, and what they add to the trainer's checkpoints.

A trainer saves only what its first rank returns, so the state is gathered there. The state has these keys:

- "version": the format's version.
- "pruner": the pruner's state, with any sharded tensor made whole. It is None without a pruner.
- "masks": for a sharded model, each packed weight's mask and strides. A trainer loads a sharded checkpoint in
  place, so the weights must have the checkpoint's masks beforehand.
- "bytes": the counters of DDP's communication hook, or None.
- "topk": each rank's state of the DDP hook for top-k gradient compression, or None without that hook.
"""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..base.formats import check_version
from ..compat.torch_private import map_instances
from ..errors import SparsityWarning
from ..model import sharded
from ..model.swapping import converting
from ..pruning import EarlyBird
from ..pruning.schedule import Schedule
from ..tensor import SparseTensor, raw
from ..tensor.pattern import Pattern

_FORMAT_VERSION = 1


def metrics(model: nn.Module, pruner: Schedule | None) -> dict[str, float]:
    """Return the pruner's metrics, and the bytes that this rank's communication hook has sent."""
    hook = _hook_state(model)
    traffic = {} if hook is None else {"bytes_sent": hook.bytes_sent, "bytes_dense": hook.bytes_dense}
    return ({} if pruner is None else pruner.metrics()) | traffic


def has_tensors(model: nn.Module, pruner: Schedule | None) -> bool:
    """Return whether `gather` is a collective that returns tensors. Otherwise its result fits into JSON."""
    return isinstance(pruner, EarlyBird) or _is_topk(_hook_state(model)) or sharded.has_shards(model)


@torch.no_grad()
def gather(model: nn.Module, pruner: Schedule | None) -> dict[str, Any]:
    """Return the state, which is complete on the first rank."""
    is_first = not _world_size() or dist.get_rank() == 0

    def on_first_rank(tensor: torch.Tensor) -> torch.Tensor | None:
        whole = sharded.whole_of(tensor)
        return whole.cpu() if is_first else None

    masks = {}
    for weight in sharded.weights_by_id(model).values() if sharded.has_shards(model) else ():
        if weight.is_packed and isinstance(whole := weight.gathered(), SparseTensor) and is_first:
            masks[weight.name] = raw.pattern(whole).to_bitmask(), whole.stride()
    hook, topk = _hook_state(model), None
    if _is_topk(hook) and _world_size():
        topk = [None] * _world_size() if is_first else None
        dist.gather_object(map_instances(torch.Tensor, torch.Tensor.cpu, hook.state_dict()), topk, dst=0)
    return {
        "version": _FORMAT_VERSION,
        "pruner": pruner and map_instances(torch.Tensor, on_first_rank, pruner.state_dict()),
        "masks": masks,
        "bytes": hook and [hook.bytes_sent, hook.bytes_dense],
        "topk": topk,
    }


def restore_masks(model: nn.Module, state: dict[str, Any]) -> None:
    """Give a sharded model the checkpoint's masks. Call it on every rank, before the trainer loads."""
    check_version(state, _FORMAT_VERSION, "PruningCallback")
    with converting(model):
        weights = {weight.name: weight for weight in sharded.weights_by_id(model).values()}
        if unknown := state["masks"].keys() - weights.keys():
            raise ValueError(f"the checkpoint has a mask for {min(unknown)!r}, which the model lacks")
        for name, (bitmask, stride) in state["masks"].items():
            weight = weights[name]
            weight.check_can_change(optimizers=[])
            pattern = Pattern.from_bitmask(bitmask, weight.shape.numel()).to(weight.device)
            weight.change_mask(pattern, stride, optimizers=[])


def restore(model: nn.Module, pruner: Schedule | None, state: dict[str, Any], *, strict: bool) -> None:
    """Continue the pruner and the communication hook. Call it on every rank, after the trainer has loaded."""
    check_version(state, _FORMAT_VERSION, "PruningCallback")
    if pruner is not None and state["pruner"] is not None:
        pruner.load_state_dict(state["pruner"], strict=strict)
    hook = _hook_state(model)
    if hook is not None and state["bytes"] is not None:
        hook.bytes_sent, hook.bytes_dense = state["bytes"]
    if _is_topk(hook) and state["topk"] is not None:
        if len(state["topk"]) == _world_size():
            hook.load_state_dict(state["topk"][dist.get_rank()])
        else:
            warnings.warn(
                f"the checkpoint has top-k residuals for {len(state['topk'])} ranks, and this run has "
                f"{max(1, _world_size())}, so top-k starts afresh",
                SparsityWarning,
                stacklevel=2,
            )


def _world_size() -> int:
    """Return the number of ranks, or 0 without a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def _hook_state(model: nn.Module) -> Any:
    """Return the state that `register_comm_hook` has registered for the model or a part of it, or None."""
    if not dist.is_available():
        return None
    from ..distributed.registration import hook_states

    return next((hook_states[module] for module in model.modules() if module in hook_states), None)


def _is_topk(hook: object) -> bool:
    """Return whether this is a `TopKState`, the only hook state that stores more than its byte counters."""
    return hasattr(hook, "state_dict")
