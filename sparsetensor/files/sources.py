"""Opening any checkpoint: packed, safetensors, torch's own, or a Hugging Face folder of one of these."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

from ..errors import MaskError
from ..tensor import SparseTensor
from ..tensor.checks import as_mask
from . import container, folders, packed, pickles
from .container import unreadable_error
from .contents import Contents, Entry, contents_of

# Stored as indices, a mask can declare any size. A real checkpoint is not pruned beyond 99.99% as a whole.
_LARGEST_RATIO = 10_000
_ALWAYS_PLAUSIBLE = 2**26


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    """Open a checkpoint file or folder of any supported kind, and describe its tensors.

    Entries can be read until the block ends. A parameter that `torch.nn.utils.prune` has split into a weight
    and a mask comes as one packed entry.

    Raises:
        ValueError: it is damaged, holds no state dict, or declares far more data than it has.
    """
    files = folders.weight_files(path) if path.is_dir() else [path]
    contents = Contents({}, {})
    with ExitStack() as stack:
        for file in files:
            entries, ties = _contents_in(file, stack)
            declared = sum(entry.spec.nbytes for entry in entries.values())
            if declared > max(_ALWAYS_PLAUSIBLE, _LARGEST_RATIO * file.stat().st_size):
                raise unreadable_error(
                    file, f"it declares {declared:,} bytes of tensors, which it cannot back"
                )
            if repeated := entries.keys() & contents.entries.keys():
                raise unreadable_error(file, f"{min(repeated)!r} is in another shard too")
            contents.entries.update(entries)
            contents.ties.update(ties)
        yield _with_prune_pairs_joined(contents)


def _contents_in(path: Path, stack: ExitStack) -> Contents:
    """Describe one file. If it has to stay open to be read, `stack` closes it."""
    if path.suffix.lower() in pickles.TORCH_SUFFIXES and not container.is_safetensors(path):
        state = {}
        for name, value in pickles.read_torch(path).items():
            if not (isinstance(name, str) and isinstance(value, torch.Tensor)):
                raise unreadable_error(path, f"it is no state dict: {name!r} is a {type(value).__name__}")
            state[name] = value
        return contents_of(state)
    file = stack.enter_context(container.opened(path))
    if packed.METADATA_KEY in file.metadata:
        return packed.contents_in(file, path)
    return Contents(
        {name: Entry(file.specs[name], None, partial(file.read, name)) for name in sorted(file.specs)}, {}
    )


def names_split_by_prune(keys: Collection[str]) -> list[str]:
    """Return each NAME that `torch.nn.utils.prune` has split into the keys NAME_orig and NAME_mask."""
    names = (key.removesuffix("_mask") for key in keys if key.endswith("_mask"))
    return [name for name in names if f"{name}_orig" in keys]


def _with_prune_pairs_joined(contents: Contents) -> Contents:
    """Replace each NAME_orig and NAME_mask with one packed entry called NAME."""
    entries, ties = contents
    keys = dict.fromkeys([*entries, *ties])
    pairs = names_split_by_prune(keys)
    if not pairs:
        return contents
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
    """Return the packed entry of a weight under its masks, of which a tied weight has several equal ones."""

    def kept() -> torch.Tensor:
        first, *others = (as_mask(mask.read(), torch.Size(weight.spec.shape), repr(name)) for mask in masks)
        if not all(torch.equal(first, other) for other in others):
            raise MaskError(f"{name!r} is tied, but its names have different masks")
        return first

    return Entry(weight.spec, int(kept().sum()), lambda: SparseTensor.from_dense(weight.read(), kept()))
