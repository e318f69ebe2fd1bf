"""Gathering all ranks' tensors into one checkpoint on rank 0, which fetches one tensor at a time."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import NamedTuple

import torch

from ..files.container import Spec
from ..files.contents import Contents, Entry, contents_of
from ..model.sharded import cut_dim, local_part
from ..tensor.cutting import join
from .grid import Grid
from .p2p.decoder import DTYPE_NAMES


class _Part(NamedTuple):
    """One rank's part of a tensor. If there are several parts, they are concatenated along `dim`."""

    rank: int
    dtype: str
    shape: tuple[int, ...]
    nnz: int | None
    dim: int | None


def write_on_first_rank(
    grid: Grid,
    tensors: Mapping[str, torch.Tensor],
    ties: Mapping[str, str],
    write: Callable[[Contents], None],
    *,
    unshared: Container[str] = (),
) -> None:
    """Have rank 0 call `write` with the first replica's tensors. This is a collective.

    Args:
        grid: this rank's place.
        tensors: this rank's tensors, by name.
        ties: maps each alias of a tied tensor to the name under which a stage lists the tensor.
        write: may read each entry any number of times. If it raises, all ranks raise.
        unshared: the names of plain tensors that no other rank of tensor parallelism has a copy of.
    """
    channel = grid.channel
    dims = {name: cut_dim(tensor) for name, tensor in tensors.items()}
    with grid.agreement():
        offered = (
            name
            for name in tensors
            if grid.replica == 0 and (grid.shard == 0 or dims[name] is not None or name in unshared)
        )
        own = contents_of({name: local_part(tensors[name]) for name in offered})
    parts = {
        name: (
            grid.rank,
            str(entry.spec.dtype).removeprefix("torch."),
            entry.spec.shape,
            entry.nnz,
            dims[name],
        )
        for name, entry in own.entries.items()
    }
    by_rank = grid.all_gather((parts, own.ties))
    holders = grid.places[0].flatten().tolist()  # The ranks of the first replica.

    def fetch(name: str, rank: int) -> torch.Tensor:
        if rank == 0:
            return own.entries[name].read()
        with grid.closing_on_error():
            channel.send(name, rank)
            return channel.receive(rank).wait()  # type: ignore[no-any-return]

    with grid.agreement():
        if grid.rank == 0:
            try:
                write(_merged_contents([by_rank[rank] for rank in holders], ties, fetch))
            finally:
                for rank in filter(None, holders):
                    channel.send(None, rank)
        elif grid.rank in holders:
            with grid.closing_on_error():
                while (name := channel.receive(0).wait()) is not None:
                    channel._send(own.entries[name].read(), 0, cache_masks=False).wait()


def _merged_contents(
    reports: list[tuple[dict[str, _Part], dict[str, str]]],
    ties: Mapping[str, str],
    fetch: Callable[[str, int], torch.Tensor],
) -> Contents:
    """Return the checkpoint's contents, from each rank's parts and ties. No tensor is fetched yet."""
    whole, parts_by_name = Contents({}, {}), defaultdict(list)
    for parts, own_ties in reports:
        whole.ties.update(own_ties)
        for name, part in parts.items():
            parts_by_name[name].append(_Part(*part))
    for name, all_parts in parts_by_name.items():
        whole.entries[name] = _entry(all_parts, partial(fetch, name))
    whole.ties.update({name: whole.ties.get(first, first) for name, first in ties.items()})
    return whole


def _entry(parts: list[_Part], fetch: Callable[[int], torch.Tensor]) -> Entry:
    first, dim = parts[0], parts[0].dim
    if dim is None:
        return Entry(Spec(DTYPE_NAMES[first.dtype], first.shape), first.nnz, partial(fetch, first.rank))
    shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
    kept = sum(torch.Size(part.shape).numel() if part.nnz is None else part.nnz for part in parts)
    return Entry(
        Spec(DTYPE_NAMES[first.dtype], shape),
        None if all(part.nnz is None for part in parts) else kept,
        lambda: join([fetch(part.rank).cpu() for part in parts], dim),
    )
