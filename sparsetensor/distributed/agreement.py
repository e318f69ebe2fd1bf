"""Checking that all ranks hold the same masks."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..errors import MaskError
from ..tensor import SparseTensor
from ..tensor.pattern import Pattern

_DIGEST_BYTES = 16
_NAME_BYTES = 1024


def check_same_patterns(
    parameters: Sequence[torch.Tensor], patterns: Sequence[Pattern | None], group: "dist.ProcessGroup | None"
) -> None:
    """A collective. Raises the same MaskError on every rank unless all give equal patterns (None: dense)."""
    device = _device_for(group, parameters[0].device)
    digests = (bytes(_DIGEST_BYTES) if p is None else p.digest[:_DIGEST_BYTES] for p in patterns)
    everyones = _all_gather(b"".join(digests), device, group)
    for index, parameter in enumerate(parameters):
        theirs = [digests[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES] for digests in everyones]
        others = [rank for rank, digest in enumerate(theirs) if digest != theirs[0]]
        if others:
            # A rank where the parameter is dense does not know its name.
            known = parameter._packed.name if isinstance(parameter, SparseTensor) else None
            padded = (known or "").encode()[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0")
            name = max(_all_gather(padded, device, group)).rstrip(b"\0").decode(errors="replace")
            which = f"parameter {name!r}" if name else f"a parameter of shape {tuple(parameter.shape)}"
            ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
            raise MaskError(
                f"{which} has a different mask on rank {ranks[others[0]]} than on rank {ranks[0]}: compute "
                "the mask from identical weights, or broadcast it, before sparsify"
            )


def _device_for(group: "dist.ProcessGroup | None", theirs: torch.device) -> torch.device:
    """The parameters' device, unless FSDP has yet to move them to one that the group serves."""
    backends = dist.get_backend_config(group)
    if f"{theirs.type}:" in backends:
        return theirs
    return torch.device("cpu" if "cpu:" in backends else backends.partition(":")[0])


def _all_gather(message: bytes, device: torch.device, group: "dist.ProcessGroup | None") -> list[bytes]:
    mine = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(device)
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyones, mine, group=group)
    return [theirs.cpu().numpy().tobytes() for theirs in everyones]
