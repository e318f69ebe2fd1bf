"""`Subscriber`: the worker's side, which checks a chain of files and then applies it to a live model."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..backends.interface import bits
from ..backends.positions import index_dtype
from ..base.arguments import check_count
from ..base.interrupts import uninterrupted
from ..files.contents import Entry
from ..model.swapping import check_swappable, converting
from ..tensor.checks import DTYPES
from . import chain, patches
from .chain import LONGEST_CHAIN, Chain, Version
from .folder import File, Folder, deltas_between, from_last_full_copy
from .installing import install, needs_swap, writable_tensors
from .states import Flat, Layout, check_kind_of_model, unwrapped


class Change(NamedTuple):
    """The entries of one tensor that differ between two versions. The fields are those of vLLM's patches.

    Attributes:
        name: the tensor's name. For a transformers model, it is the name that a checkpoint has.
        indices: ascending positions in the flattened tensor, as int32, or as int64 from 2^31 entries.
        values: the new values at those positions, in the published dtype.
        full_shape: the shape of the whole tensor.
    """

    name: str
    indices: torch.Tensor
    values: torch.Tensor
    full_shape: tuple[int, ...]


class Subscriber:
    """Brings a live model to the versions that a `Publisher` writes, in place and bit for bit.

    It keeps no copy of the weights. A weight that is published packed becomes packed, with the same mask.

    Args:
        model: a model with the published names, shapes and ties, in the published dtype or a wider one.
        path: the publisher's folder, or a URL at which fsspec can list and read it.
        storage_options: options for fsspec's file system, such as credentials.

    Example:
        >>> st.deltas.Publisher(trained := nn.Linear(8, 8), "shared").publish()
        1
        >>> st.deltas.Subscriber(worker := nn.Linear(8, 8), "shared").update()
        1
        >>> torch.equal(worker.weight, trained.weight)
        True
    """

    def __init__(
        self,
        model: nn.Module,
        path: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_kind_of_model(model)
        self._model, self._folder = model, Folder(path, storage_options)
        self._held: Version | None = None
        # Since the last success: how often a chain that begins with each file has failed.
        self._failures = Counter[File]()

    @property
    def version(self) -> int | None:
        """The version that the model holds, or None before the first update."""
        return None if self._held is None else self._held.number

    def newest(self) -> int | None:
        """Return the newest published version, or None if there is none yet."""
        return max((file.version for file in self._folder.files()), default=None)

    def update(self, version: int | None = None) -> int:
        """Bring the model to a version, and return its number. Do not run the model meanwhile.

        The result is computed and checked before the model changes, so an error leaves the model as it was.

        Args:
            version: any version that is still stored, also an earlier one. By default, the newest.

        Raises:
            FileNotFoundError: the version, or a file that leads to it, is missing.
            ValueError: a file is damaged or foreign, or the model does not fit or has been changed.
        """
        files = self._files_for(version)
        if files:
            with self._checked(files) as (opened, tensors, swapped), converting(self._model):
                check_swappable((name, tensors[name]) for name in swapped)
                with uninterrupted():
                    self._held = None  # If even this fails, the next update starts from a full copy.
                    for name in filter(opened.changes, tensors):
                        with torch.inference_mode(tensors[name].is_inference()), torch.no_grad():
                            now = _flat(tensors, opened, name)
                            install(name, tensors[name], opened.replay(name, now, in_place=True))
                    self._held = opened.end
        assert self._held is not None
        return self._held.number

    def changes(self, version: int) -> Iterator[Change]:
        """Yield what `update(version)` would change, one tensor at a time. The model itself does not change.

        Args:
            version: as for `update`, whose errors this raises before it yields anything.
        """
        return self._changes(version, self._held)

    def _changes(self, version: int, held: Version | None) -> Iterator[Change]:
        with self._checked(self._files_for(version)) as (opened, tensors, _):
            before = partial(_flat, tensors, opened)
            old, new = (
                _as_in_checkpoint(self._model, opened.end.layout, read)
                for read in (before, lambda name: opened.replay(name, before(name)))
            )
            for name, (spec, _, read_new) in new.items():
                if self._held is not held:
                    raise RuntimeError("the model was updated before its changes were read: read them first")
                values = read_new().reshape(-1)
                positions = torch.from_numpy(patches.changed_positions(old[name].read().reshape(-1), values))
                if len(positions):
                    changed = bits(values)[positions].view(values.dtype)
                    yield Change(name, positions.to(index_dtype(spec.numel)), changed, spec.shape)

    def _files_for(self, version: int | None) -> list[File]:
        """Choose the files that lead from the model's version to another. After an error, try others."""
        if version is not None:
            check_count(version, "version")
        files = self._folder.files()
        if not files:
            raise FileNotFoundError(
                f"nothing has been published at {self._folder}. If that is the right path, wait for the "
                "trainer by calling newest() until it is not None"
            )
        oldest, newest = min(files).version, max(files).version
        wanted, held = newest if version is None else int(version), self._held
        if held is not None and held.number == wanted and chain.is_published(self._folder, files, held):
            return []
        deltas = None if held is None else deltas_between(held.number, wanted, files)
        anew = from_last_full_copy(wanted, files)
        from_the_one_before = anew and from_last_full_copy(wanted, files - {anew[0]})
        ways = [way for way in (deltas, anew, from_the_one_before) if way and len(way) <= LONGEST_CHAIN]
        if not ways:
            raise FileNotFoundError(
                f"version {wanted} cannot be read, because it or a file that leads to it is missing. The "
                f"path has files from version {oldest} to version {newest}"
            )
        return min(ways, key=lambda way: self._failures[way[0]])

    @contextmanager
    def _checked(self, files: list[File]) -> Iterator[tuple[Chain, dict[str, torch.Tensor], list[str]]]:
        """Open the files, and check all that they would do to the model.

        This yields the chain, the model's distinct tensors, and the names of those that would change type.
        """
        tensors, layout = writable_tensors(self._model)
        self._failures.update(files[:1])
        with chain.opened(self._folder, files, self._held) as opened:
            published = opened.end.layout
            for name, spec in layout.specs.items():
                if name in published.specs and _holds_exactly(spec.dtype, published.specs[name].dtype):
                    layout.specs[name] = spec._replace(dtype=published.specs[name].dtype)
            layout.check_equal(
                published, "Build the worker's model like the trainer's, in the published dtype"
            )
            results = opened.verified(partial(_flat, tensors, opened))
            swapped = [name for name, flat in results if needs_swap(name, tensors[name], flat)]
            self._failures.clear()
            yield opened, tensors, swapped


def _flat(tensors: dict[str, torch.Tensor], opened: Chain, name: str) -> Flat:
    return Flat.of(tensors[name], opened.end.layout.specs[name].dtype)


def _holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide in DTYPES and narrow in DTYPES and torch.promote_types(wide, narrow) is wide


def _as_in_checkpoint(model: nn.Module, layout: Layout, read: Callable[[str], Flat]) -> dict[str, Entry]:
    """Describe dense CPU tensors. transformers stores some under other names, or splits or joins them."""

    def dense(name: str) -> torch.Tensor:
        return read(name).on_host().tensor().to_dense()

    entries = {name: Entry(spec, None, partial(dense, name)) for name, spec in layout.specs.items()}
    modeling = sys.modules.get("transformers.modeling_utils")
    inner = modeling and next((m for m in model.modules() if isinstance(m, modeling.PreTrainedModel)), None)
    state = {} if inner is None else unwrapped(inner.state_dict(keep_vars=True))
    if inner is None or state.keys() != {*entries, *layout.ties}:
        return entries
    from ..integrations.huggingface.conversions import as_stored, to_store

    return as_stored(inner, {name: entries[layout.ties.get(name, name)] for name in to_store(inner, state)})
