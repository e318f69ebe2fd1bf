"""The linear product or embedding lookup of a tensor-parallel layer, computed on each rank's shard.

DTensor's own rules run below autograd, where a weight's gradient would be dense. This module intercepts the
two operations above autograd, and calls them on the local shards, so the backward pass uses the packed
kernels too. Every other operation in the layer's `forward` still follows DTensor's rules.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.overrides import TorchFunctionMode

from ..model.dtensors import ShardSpec, differentiable_local
from ..tensor.tables import Args, Kwargs


@torch.compiler.disable
def forward_on_parts(forward: Callable[..., Any], result: Placement, /, *args: Any, **kwargs: Any) -> Any:
    """Call a layer's `forward` on the local shards. Partial sums are reduced to the placement `result`."""
    with _LocalProductMode(result):
        return forward(*args, **kwargs)


class _LocalProductMode(TorchFunctionMode):
    """Intercepts `F.linear` and `F.embedding` when the input and the weight are DTensors."""

    def __init__(self, result: Placement) -> None:
        super().__init__()
        self._result = result

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if (
            func in (F.linear, F.embedding)
            and len(args) > 1
            and all(isinstance(a, DTensor) for a in args[:2])
        ):
            func = self._linear if func is F.linear else self._embedding
        return func(*args, **(kwargs or {}))

    def _linear(self, x: DTensor, weight: DTensor, bias: DTensor | None = None) -> torch.Tensor:
        spread = ShardSpec.of(weight)
        if spread.dim == 0:
            whole = _redistributed(x, Replicate()).to_local(grad_placements=[Partial()])
            out = F.linear(
                whole, differentiable_local(weight), None if bias is None else differentiable_local(bias)
            )
            return _sharded_by_features(spread, out, weight.shape[0])
        summed = self._summed(
            spread, F.linear(_redistributed(x, Shard(x.ndim - 1)).to_local(), differentiable_local(weight))
        )
        return summed if bias is None else summed + bias.to(summed.dtype)

    def _embedding(
        self, ids: DTensor, weight: DTensor, padding_idx: int | None = None, *unused: Any, **options: Any
    ) -> torch.Tensor:
        spread = ShardSpec.of(weight)
        table = differentiable_local(weight)
        own_ids = _redistributed(ids, Replicate()).to_local()
        if spread.dim == 1:
            return _sharded_by_features(spread, F.embedding(own_ids, table, padding_idx), weight.shape[1])
        start, stop = spread.bounds()
        if start == stop:  # The empty table stays in the graph, so that this rank takes part in backward.
            return self._summed(spread, table.sum(0).to_dense().expand(*own_ids.shape, -1).contiguous())
        # An id outside the whole table is passed on to the first or the last rank's lookup, which raises.
        elsewhere = (own_ids < start) & (start > 0) | (own_ids >= stop) & (stop < len(weight))
        padding = padding_idx - start if padding_idx in range(start, stop) else None  # type: ignore[operator]
        rows = F.embedding((own_ids - start).masked_fill(elsewhere, 0), table, padding)
        return self._summed(spread, rows.masked_fill(elsewhere.unsqueeze(-1), 0))

    def _summed(self, spread: ShardSpec, out: torch.Tensor) -> DTensor:
        return _redistributed(ShardSpec(spread.mesh, Partial(), out.shape).tensor(out), self._result)


def _redistributed(tensor: DTensor, placement: Placement) -> DTensor:
    return tensor if tensor.placements == (placement,) else tensor.redistribute(placements=[placement])


def _sharded_by_features(spread: ShardSpec, out: torch.Tensor, features: int) -> DTensor:
    return ShardSpec(spread.mesh, Shard(out.ndim - 1), torch.Size([*out.shape[:-1], features])).tensor(out)
