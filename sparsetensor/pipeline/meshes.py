"""Assigning each rank its replica, stage and shard, from a number of stages or from a DeviceMesh."""

from typing import TYPE_CHECKING

import numpy as np
import torch.distributed as dist
from torch import nn

from ..base.arguments import check_count
from ..model import sharded
from .grid import Grid
from .p2p import Channel

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# The names of a mesh's dimensions for the replicas, the stages and the shards.
DIMENSIONS = ("dp", "pp", "tp")


def check_mesh(mesh: "DeviceMesh") -> None:
    names = getattr(mesh, "mesh_dim_names", None)
    if not (names and set(names) <= set(DIMENSIONS)):
        raise ValueError(
            "mesh must be a DeviceMesh whose dimensions are named 'dp' for replicas, 'pp' for stages and "
            f"'tp' for tensor parallelism. Any may be left out, but it has the names {names}"
        )


def places_of_ranks(channel: Channel, stages: int | None, mesh: "DeviceMesh | None") -> np.ndarray:
    """Return an array of all ranks, indexed by replica, stage and shard.

    Without a mesh, neighbouring stages get consecutive ranks, which a launcher tends to put on one machine.
    """
    if mesh is not None:
        return _places_in_mesh(channel, stages, mesh)
    stages = channel.size if stages is None else stages
    check_count(stages, "stages")
    if channel.size % stages:
        raise ValueError(
            f"{stages} stages need a multiple of {stages} ranks, not {channel.size}: start the script with "
            f"`mpiexec -n {stages}` or `torchrun --nproc-per-node {stages}`"
        )
    return np.arange(channel.size).reshape(-1, stages, 1)


def _places_in_mesh(channel: Channel, stages: int | None, mesh: "DeviceMesh") -> np.ndarray:
    check_mesh(mesh)
    if (mesh.size(), dist.get_rank()) != (channel.size, channel.rank):
        raise ValueError(
            f"mesh must hold all {channel.size} ranks, numbered as the transport numbers them. It has "
            f"{mesh.size()}, and rank {channel.rank} is its rank {dist.get_rank()}"
        )
    names = list(dict.fromkeys([*(mesh.mesh_dim_names or ()), *DIMENSIONS]))
    ranks = np.array(mesh.mesh.tolist()).reshape([*mesh.shape, 1, 1][: len(names)])
    places = ranks.transpose([names.index(name) for name in DIMENSIONS])
    if stages not in (None, places.shape[1]):
        raise ValueError(
            f"stages is {stages!r}, but the mesh has {places.shape[1]} along 'pp': leave stages out"
        )
    return places


def check_shards(grid: Grid, name: str, layer: nn.Module) -> None:
    """Raise ValueError if a parameter is sharded in any way but by tensor parallelism within its stage."""
    for key, parameter in layer.named_parameters(name):
        if sharded.is_shard(parameter) and (
            parameter.device_mesh.mesh.tolist() != grid.partners() or sharded.is_under_fsdp(layer)
        ):
            raise ValueError(
                f"{key!r} is sharded, which a Pipeline allows only by parallelize_module over mesh['tp']: "
                "pass that mesh to the Pipeline"
            )
