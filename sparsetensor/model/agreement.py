"""The check that all ranks hold the same masks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..errors import MaskError
from ..tensor import SparseTensor, raw
from ..tensor.pattern import Pattern


def check_same_patterns(
    parameters: Sequence[torch.Tensor],
    patterns: Sequence[Pattern | None],
    group: "dist.ProcessGroup | None",
    names: Sequence[str | None] = (),
) -> None:
    """Raise the same MaskError on every rank unless all ranks pass equal patterns.

    This is a collective. `patterns` has an entry for each parameter, which is None for a dense parameter.
    Without `names`, the error uses the names that packed parameters know.
    """
    digests = [None if pattern is None else pattern.digest for pattern in patterns]
    names = names or [
        raw.name(parameter) if isinstance(parameter, SparseTensor) else None for parameter in parameters
    ]
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    gathered: list[Any] = [None] * len(ranks)
    # NCCL gathers objects on the current GPU, and a script need not have selected its own.
    with torch.cuda.device_of(parameters[0]):
        dist.all_gather_object(gathered, list(zip(digests, names)), group=group)
    for parameter, *by_rank in zip(parameters, *gathered, strict=True):
        rank_digests, rank_names = zip(*by_rank)
        if differing := [rank for rank, digest in zip(ranks, rank_digests) if digest != rank_digests[0]]:
            # A rank where the parameter is dense does not know its name.
            name = next(filter(None, rank_names), None)
            which = f"parameter {name!r}" if name else f"a parameter of shape {tuple(parameter.shape)}"
            raise MaskError(
                f"{which} has a different mask on rank {differing[0]} than on rank {ranks[0]}: "
                "compute the mask from identical weights, or broadcast it, before sparsify"
            )
