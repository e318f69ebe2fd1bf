"""`Publisher`: the trainer's side, which compares the model with its last version and writes the next."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..base.arguments import check_count
from ..checkpoint.gathering import Describer, write_on_first_rank
from ..checkpoint.saving import storable_state
from ..errors import SparsityWarning
from ..files import container
from ..files.contents import Contents, Entry, contents_of
from ..files.packed import stored_bytes
from ..model import sharded
from ..tensor.checks import DTYPES
from . import chain, patches
from .chain import LONGEST_CHAIN, PATCH, Version
from .folder import File, Folder, from_last_full_copy
from .states import Digest, Flat, Layout, MisfitError, check_kind_of_model, check_no_merged_adapter, unwrapped

_NEW_PATH = "Publish another model, or another dtype, to a path of its own"


class Publisher:
    """Publishes versions of a model's parameters and buffers, most of them as small, exact deltas.

    It keeps one copy of the weights in host memory, in the published dtype. If `path` has versions of this
    model already, it continues from the newest. Only one publisher may write to a path at a time.

    Args:
        model: a dense or packed model, which may be wrapped in DDP or be sharded.
        path: a folder, or a URL that fsspec can write to, such as "s3://bucket/run".
        dtype: the dtype to which floating-point tensors are rounded. By default each keeps its own.
        full_every: a full copy is written as well every this many versions, for workers that join late.
            One comes sooner if the deltas since the last one are larger than it.
        keep: how many full copies to keep. Versions before the oldest of them are removed. None keeps all,
            and also stops later publishers on this path from removing any.
        storage_options: options for fsspec's file system, such as credentials.

    Example:
        >>> publisher = st.deltas.Publisher(nn.Linear(8, 8), "weights", dtype=torch.bfloat16)
        >>> publisher.publish(), publisher.publish()
        (1, 2)
    """

    def __init__(
        self,
        model: nn.Module,
        path: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        *,
        full_every: int = 50,
        keep: int | None = 2,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_kind_of_model(model)
        if dtype is not None and not (dtype in container.CODES and dtype.is_floating_point):
            raise ValueError(f"dtype must be a floating-point dtype, such as torch.bfloat16, not {dtype!r}")
        check_count(full_every, "full_every")
        if full_every > LONGEST_CHAIN:
            raise ValueError(
                f"full_every must be at most {LONGEST_CHAIN}, because a worker opens that many files"
            )
        if keep is not None:
            check_count(keep, "keep")
        self._model, self._dtype, self._full_every, self._keep = model, dtype, full_every, keep
        self._folder = Folder(path, storage_options)
        # `_weights` are those of the version `_last`. Without that version, they mean nothing.
        self._last: Version | None = None
        self._weights: dict[str, Flat] = {}
        self._delta_bytes = 0  # Since the last full copy.

    def publish(self) -> int | None:
        """Write the model's present weights as the next version, and return its number, counted from 1.

        For a sharded model, every rank must call this. For that and for DDP, only the first rank writes, and
        the others return None. If this raises, earlier versions stay readable, and it can be called again.

        Raises:
            ValueError: the path holds versions of a model with other names, shapes or dtypes.
            RuntimeError: another publisher has written to the path since this one did.
        """
        check_no_merged_adapter(self._model)
        # Later calls write to the copy of the weights, so it must not be made in inference mode.
        with torch.inference_mode(mode=False), torch.no_grad():
            if sharded.is_sharded(self._model):
                write_on_first_rank(self._model, self._publish)
            elif _is_first_replica(self._model):
                self._publish(None, contents_of)
        return None if self._last is None else self._last.number

    def _publish(self, state: dict[str, torch.Tensor] | None, describe: Describer) -> None:
        contents = describe(unwrapped(storable_state(self._model, state)))
        layout, files = self._layout(contents), self._folder.files()
        newest = max((file.version for file in files), default=0)
        if self._last is not None and newest > self._last.number:
            raise RuntimeError(
                f"another publisher has written version {newest} to this path. Publish from one process, or "
                "give each the DDP wrapper, and give each run a path of its own"
            )
        late_workers_files = from_last_full_copy(newest, files)
        # If the newest version cannot be read, its full copy still shows whose versions these are.
        for attempt in (late_workers_files, sorted(file for file in files if file.is_full)[-1:]):
            if attempt and self._last is None:
                self._resume(attempt, layout)
        if (base := self._last) is not None:
            layout.check_equal(base.layout, _NEW_PATH)
        number = max(newest, base.number if base else 0) + 1
        self._last = None
        if base is None or base.number != newest:
            base, self._weights = None, {}
        delta, digest = self._advance(contents, layout)
        version = Version(number, digest, layout)
        if base is not None:
            chain.write(self._folder, Contents(delta, {}), version, base)
        entries = {name: flat.entry() for name, flat in self._weights.items()}
        self._delta_bytes += sum(map(stored_bytes, delta.values()))
        is_far = not late_workers_files or len(late_workers_files) >= self._full_every
        if base is None or is_far or self._delta_bytes > sum(map(stored_bytes, entries.values())):
            chain.write(self._folder, Contents(entries, layout.ties), version, None)
            self._delta_bytes = 0
        self._last = version
        self._folder.remove_old(self._keep)

    def _layout(self, contents: Contents) -> Layout:
        """Return the layout in which these contents are published."""
        layout = Layout.of(contents)
        for name, spec in layout.specs.items():
            if name.endswith(PATCH):
                raise ValueError(f"cannot publish {name!r}: its suffix is reserved for patches, so rename it")
            if self._dtype is not None and spec.dtype in DTYPES:
                layout.specs[name] = spec._replace(dtype=self._dtype)
            if contents.entries[name].nnz is not None and layout.specs[name].dtype not in DTYPES:
                raise ValueError(f"{name!r} is packed, and a packed weight cannot have dtype {self._dtype}")
        return layout

    def _resume(self, files: list[File], layout: Layout) -> None:
        """Read a version back, so that workers can follow the next one by a delta."""
        self._weights = {}
        try:
            with chain.opened(self._folder, files, None) as opened:
                layout.check_equal(opened.end.layout, _NEW_PATH)
                self._weights, self._last = dict(opened.verified(lambda name: None)), opened.end
        except MisfitError:
            raise
        except ValueError as error:
            warnings.warn(f"publishing a full copy, because {error}", SparsityWarning, stacklevel=4)

    def _advance(self, contents: Contents, layout: Layout) -> tuple[dict[str, Entry], str]:
        """Bring `_weights` up to date, a tensor at a time. Return the delta's entries and the new digest."""
        delta, digest = {}, Digest(layout)
        for name, spec in layout.specs.items():
            old, new = self._weights.get(name), Flat.of(contents.entries[name].read(), spec.dtype).on_host()
            digest.add(new)
            if old is not None and old.mask is new.mask:
                positions = patches.changed_positions(old.values, new.values)
                if len(positions) == 0:
                    continue
                if 2 * len(positions) <= len(new.values):
                    patch = patches.encode(old.values, new.values, positions)
                    delta[name + PATCH] = Flat((len(patch),), patch, None).entry()
                    old.values.copy_(new.values)
                    continue
            self._weights[name] = new.on_host(copy=True)
            delta[name] = self._weights[name].entry()
        return delta, str(digest)


def _is_first_replica(model: nn.Module) -> bool:
    wrappers = (part for part in model.modules() if isinstance(part, nn.parallel.DistributedDataParallel))
    return all(dist.get_rank(wrapper.process_group) == 0 for wrapper in wrappers)
