"""Opening any supported checkpoint: packed, safetensors or `torch.save`, as a file or a model folder."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ..errors import MaskError
from ..tensor import SparseTensor
from ..tensor.checks import DTYPES, as_mask
from . import compressed_tensors, container, folders, packed, pickles, state_dicts
from .container import Container, Spec, unreadable_error
from .contents import Contents, Entry, contents_of
from .limits import ByteBudget, TooLargeError, plausible_size


@dataclass(frozen=True)
class Source:
    """The path of a checkpoint, with the options that select one model in it. It is `os.PathLike`.

    Attributes:
        path: a file or a folder.
        key: the dotted key of the state dict in a training checkpoint.
        variant: the variant of a folder's weights, such as "fp16".
        size_limit: the most bytes that the model may unpack to. By default, the `plausible_size` of its
            files.
    """

    path: Path
    key: str | None = None
    variant: str | None = None
    size_limit: int | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def weights(self) -> folders.Weights:
        """Return the files that hold the model's weights."""
        if self.path.is_dir():
            return folders.weights_in(self.path, self.variant)
        container.require_file(self.path)
        if self.variant is not None:
            raise unreadable_error(self.path, "only a folder has variants, and it is a file")
        return folders.Weights([self.path])


class Checkpoint(NamedTuple):
    """An open checkpoint.

    Attributes:
        contents: its model's tensors.
        key: the dotted key under which they were found, which is empty at the top level.
        is_packed: whether it is in the packed format, which records which tensors are pruned.
    """

    contents: Contents
    key: str = ""
    is_packed: bool = False


@contextmanager
def opened(
    source: Source, *, limit_packed: bool = True, weights: folders.Weights | None = None
) -> Iterator[Checkpoint]:
    """Open a checkpoint file or folder of any supported kind, and describe its tensors.

    Entries can be read until the block ends. A parameter that `torch.nn.utils.prune` has split into a weight
    and a mask becomes one packed entry. A weight in a sparse format of compressed-tensors also becomes one
    packed entry.

    Args:
        source: what to open.
        limit_packed: whether the size limit also applies to a packed file. A caller that checks each shape
            against a model does not need it.
        weights: the source's files, if the caller has found them already.

    Raises:
        ValueError: it is damaged, holds no state dict or several, or declares far more data than it has.
    """
    weights = weights or source.weights()
    contents = Contents({}, {})
    names: set[str] = set()
    with ExitStack() as stack:
        shards = _open_files(weights.files, source, stack)
        for file, shard in zip(weights.files, shards):
            entries, ties = shard.contents
            if repeated := names & {*entries, *ties}:
                raise unreadable_error(file, f"{min(repeated)!r} is in another shard too")
            names.update(entries, ties)
            contents.entries.update(entries)
            contents.ties.update(ties)
        if absent := [name for name in weights.names if joined_name(name, names) not in names]:
            raise unreadable_error(source.path, f"its index names {min(absent)!r}, which no shard holds")
        is_packed = all(shard.is_packed for shard in shards)
        if limit_packed or not is_packed:
            unpacked = sum(contents.entries[contents.ties.get(name, name)].spec.nbytes for name in names)
            plausible = plausible_size(sum(file.stat().st_size for file in weights.files))
            try:
                ByteBudget(plausible if source.size_limit is None else source.size_limit).spend(unpacked)
            except TooLargeError as error:
                raise unreadable_error(source.path, str(error)) from None
            contents = _with_prune_pairs_joined(compressed_tensors.with_parts_joined(contents, source.path))
        yield Checkpoint(contents, shards[0].key, is_packed)


def read_all(path: Path) -> dict[str, torch.Tensor]:
    """Return all the tensors of a small checkpoint."""
    with opened(Source(path)) as checkpoint:
        return {name: entry.read() for name, entry in checkpoint.contents.by_every_name().items()}


def joined_name(stored: str, names: Collection[str]) -> str:
    """Return the name in `names` that a stored tensor is part of. For example, a mask maps to its weight."""
    if stored in names:
        return stored
    layer, _, part = stored.rpartition(".")
    if part in compressed_tensors.PARTS and f"{layer}.weight" in names:
        return f"{layer}.weight"
    stems = (stored.removesuffix(suffix) for suffix in (*packed.MASK_SUFFIXES, "_orig", "_mask"))
    return next((stem for stem in stems if stem in names), stored)


def _open_files(paths: list[Path], source: Source, stack: ExitStack) -> list[Checkpoint]:
    """Describe each file, detecting its format from its first bytes. Open files are added to `stack`."""
    files = {
        path: stack.enter_context(container.opened(path)) for path in paths if container.is_safetensors(path)
    }
    if files and source.key is not None:
        raise unreadable_error(min(files), "a safetensors file holds one model, so leave the key out")
    descriptions = {file.metadata.get(packed.METADATA_KEY) for file in files.values()}
    if len(files) == len(paths) > 1 and len(descriptions) == 1 and None not in descriptions:
        # A version 1 folder splits one packed file into shards, each with the whole file's metadata.
        return [_safetensors(container.joined(list(files.values())), source.path)]
    return [_safetensors(files[path], path) if path in files else _pickled(path, source) for path in paths]


def _safetensors(file: Container, path: Path) -> Checkpoint:
    if packed.is_packed(file):
        return Checkpoint(packed.contents_in(file, path), is_packed=True)
    entries = {name: Entry(file.specs[name], None, partial(file.read, name)) for name in sorted(file.specs)}
    return Checkpoint(Contents(entries, {}))


def _pickled(path: Path, source: Source) -> Checkpoint:
    """Describe a pickle's tensors. A weight in one of torch's own sparse layouts is read as a dense one."""
    stored: object
    if path.suffix.lower() == ".npz":
        stored = pickles.read_npz(path)
    else:
        stored = pickles.read_pickle(path, extra_bytes=source.size_limit or 0)
    tensors, key = state_dicts.find(stored, path, source.key)
    sparse = {name: t for name, t in tensors.items() if t.layout != torch.strided and t.dtype in DTYPES}
    contents = contents_of({name: tensor for name, tensor in tensors.items() if name not in sparse})
    for name, tensor in sparse.items():
        contents.entries[name] = Entry(Spec(tensor.dtype, tuple(tensor.shape)), None, tensor.to_dense)
    return Checkpoint(contents, key)


def names_split_by_prune(keys: Collection[str]) -> list[str]:
    """Return each NAME that `torch.nn.utils.prune` has split into the keys NAME_orig and NAME_mask."""
    names = (key.removesuffix("_mask") for key in keys if key.endswith("_mask"))
    return [name for name in names if f"{name}_orig" in keys]


def _with_prune_pairs_joined(contents: Contents) -> Contents:
    """Replace each NAME_orig and NAME_mask with one packed entry called NAME."""
    entries, ties = contents
    keys = dict.fromkeys([*entries, *ties])
    pairs = names_split_by_prune(keys)
    renamed = {f"{name}_orig": name for name in pairs}
    # A weight that is pruned under one of its names is pruned under all, as after `prune.remove`.
    masks = defaultdict(list)
    for key, name in renamed.items():
        masks[ties.get(key, key)].append(entries[ties.get(f"{name}_mask", f"{name}_mask")])
    dropped = {f"{name}_mask" for name in pairs}
    joined = Contents({}, {})
    for key in (key for key in keys if key not in dropped):
        name = renamed.get(key, key)
        if key in ties:
            joined.ties[name] = renamed.get(ties[key], ties[key])
        else:
            joined.entries[name] = _masked(name, entries[key], masks[key]) if key in masks else entries[key]
    return joined


def _masked(name: str, weight: Entry, masks: list[Entry]) -> Entry:
    """Return the packed entry of a masked weight. A tied weight has several masks, which must be equal."""

    def kept() -> torch.Tensor:
        first, *others = (as_mask(mask.read(), torch.Size(weight.spec.shape), repr(name)) for mask in masks)
        if not all(torch.equal(first, other) for other in others):
            raise MaskError(f"{name!r} is tied, but its names have different masks")
        return first

    return Entry(weight.spec, int(kept().sum()), lambda: SparseTensor.from_dense(weight.read(), kept()))
