"""The check that all ranks hold the same masks."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..errors import MaskError
from ..tensor import SparseTensor, raw
from ..tensor.pattern import Pattern

_DIGEST_BYTES = 16
_NAME_BYTES = 1024


def check_same_patterns(
    parameters: Sequence[torch.Tensor], patterns: Sequence[Pattern | None], group: "dist.ProcessGroup | None"
) -> None:
    """Raise the same MaskError on every rank unless all ranks pass equal patterns.

    This is a collective. `patterns` has an entry for each parameter, which is None for a dense parameter.
    """
    device = _collective_device(group, parameters[0].device)
    digests = (bytes(_DIGEST_BYTES) if p is None else p.digest[:_DIGEST_BYTES] for p in patterns)
    gathered = _all_gather(b"".join(digests), device, group)
    for index, parameter in enumerate(parameters):
        by_rank = [digests[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES] for digests in gathered]
        differing = [rank for rank, digest in enumerate(by_rank) if digest != by_rank[0]]
        if differing:
            # A rank where the parameter is dense does not know its name.
            known = raw.name(parameter) if isinstance(parameter, SparseTensor) else None
            padded = (known or "").encode()[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0")
            name = max(_all_gather(padded, device, group)).rstrip(b"\0").decode(errors="replace")
            which = f"parameter {name!r}" if name else f"a parameter of shape {tuple(parameter.shape)}"
            ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
            raise MaskError(
                f"{which} has a different mask on rank {ranks[differing[0]]} than on rank {ranks[0]}: "
                "compute the mask from identical weights, or broadcast it, before sparsify"
            )


def _collective_device(group: "dist.ProcessGroup | None", preferred: torch.device) -> torch.device:
    """Return `preferred` if the group has a backend for it, and otherwise a device that the group supports.

    The parameters may be on an unsupported device if FSDP has not moved them yet. The result then has no
    index, so it means the current GPU.
    """
    backends = dist.get_backend_config(group)
    if f"{preferred.type}:" in backends:
        return preferred
    return torch.device("cpu" if "cpu:" in backends else backends.partition(":")[0])


def _all_gather(message: bytes, device: torch.device, group: "dist.ProcessGroup | None") -> list[bytes]:
    """Return every rank's message, in the order of the ranks. All messages must have one length."""
    mine = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(device)
    gathered = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, mine, group=group)
    return [received.cpu().numpy().tobytes() for received in gathered]
