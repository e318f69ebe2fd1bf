"""Keeping the ranks of a tensor-parallel mesh on the same batch and the same random numbers.

Each rank holds a part of every layer, so the sum of their partial results is meaningless if their activations
differ. Activations differ if the ranks get different batches, draw different dropout masks, or sample
different tokens.
"""

import zlib
from collections.abc import Iterable
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..backends.interface import bits
from ..base import generators
from ..compat.torch_private import assert_on_device
from ..model import sharded

_DIFFERENT_INPUTS = (
    "the ranks of a tensor-parallel mesh were given different inputs, and each holds only a part of every "
    "layer: give them the same batch. Only ranks along a data-parallel dimension may differ"
)
_ODD_FACTOR = 0x2545F4914F6CDD1D


def keep_in_lockstep(modules: Iterable[nn.Module], mesh: DeviceMesh) -> None:
    """Before each call of these modules, compare the inputs and copy the first rank's random state.

    Only the first call waits for the GPU to get the result of the comparison. In later calls, different
    inputs fail an assertion on the GPU itself.
    """
    device = torch.device(mesh.device_type)
    hosts = _host_group(mesh.get_group())
    is_first = True

    @torch.compiler.disable
    def before_call(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        nonlocal is_first
        states = generators.states(device)
        for state in states:
            dist.broadcast(state, group=hosts, group_src=0)
        generators.restore(device, states)
        checksum = _checksum([*args, *map(kwargs.get, sorted(kwargs))], device)
        bounds = torch.stack([checksum, ~checksum])
        dist.all_reduce(bounds, dist.ReduceOp.MAX, mesh.get_group())
        agree = bounds[0] == ~bounds[1]  # The largest checksum equals the smallest.
        may_wait = is_first or bounds.is_cpu
        is_first = False
        if not may_wait:
            assert_on_device(agree, _DIFFERENT_INPUTS)
        elif not agree:
            raise ValueError(_DIFFERENT_INPUTS)

    for module in modules:
        module.register_forward_pre_hook(before_call, with_kwargs=True)


@cache
def _host_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Return a gloo group of the same ranks. The other ranks need not take part in creating it."""
    ranks = dist.get_process_group_ranks(group)
    return dist.new_group(ranks, backend="gloo", use_local_synchronization=True)  # type: ignore[return-value]


def _checksum(inputs: Iterable[object], device: torch.device) -> torch.Tensor:
    """Hash the shapes and entries of the tensors among the inputs, on the device."""
    total = torch.zeros((), dtype=torch.int64, device=device)
    for tensor in inputs:
        if isinstance(tensor, torch.Tensor) and not sharded.is_shard(tensor):
            flat, start = tensor.detach().flatten(), zlib.crc32(repr(tensor.shape).encode())
            entries = (bits(flat) if flat.is_floating_point() else flat).to(total, non_blocking=True)
            factors = torch.arange(start, start + len(flat), device=device) * _ODD_FACTOR
            total = total * _ODD_FACTOR + ((entries + 1) * (factors ^ factors >> 29 | 1)).sum()
    return total
