"""Reading masks in any supported form, from memory or from a file, into one flat dict."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, cast

from ..errors import MaskError
from ..files import container, folders, pickles, sources
from ..files.sources import names_split_by_prune
from ..tensor import SparseTensor, raw

Masks = Mapping[str, object] | str | os.PathLike[str]
_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".pkl", ".pickle", ".npz", ".safetensors")


class DeferredMask(NamedTuple):
    """A packed tensor's mask, expanded only after its shape is checked, since a file may claim any shape."""

    tensor: SparseTensor


def keyed_masks(masks: Masks) -> dict[str, object]:
    """Return each mask under its dotted key. Neither keys nor masks have been checked against a model.

    Of a state dict of `torch.nn.utils.prune`, or of a packed model, only the masks are returned.
    """
    if isinstance(masks, str | os.PathLike):
        try:
            masks = _read_file(Path(masks))
        except ValueError as error:
            raise MaskError(str(error)) from None
    if not isinstance(masks, Mapping):
        raise MaskError(
            "the mask must be a dict from parameter names to tensors, or a file's path, not a "
            f"{type(masks).__name__}"
        )
    if masks.keys() == {"state", "groups"} and isinstance(state := masks["state"], Mapping):
        masks = state  # This is the state dict of one of torch.ao's sparsifiers.
    flat: dict[str, object] = {}
    for key, mask in _flattened(masks, prefix=""):
        if flat.setdefault(key, mask) is not mask:
            raise MaskError(f"the mask has two entries for {key!r}")
    if split := names_split_by_prune(flat):
        return {name: flat[f"{name}_mask"] for name in split}
    sparse = {key: value for key, value in flat.items() if isinstance(value, SparseTensor)}
    if any(map(_holds_weights, sparse.values())):
        return {key: DeferredMask(tensor) for key, tensor in sparse.items()}
    return flat


def _holds_weights(tensor: SparseTensor) -> bool:
    """Return whether the tensor has values other than 0 and 1, which makes it a weight and not a 0/1 mask."""
    values = raw.values(tensor)
    return not tensor.is_meta and bool((values * (values - 1)).any())


def _flattened(masks: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    """Yield the leaves of nested dicts under dotted keys, leaving out those that are None."""
    for key, value in masks.items():
        if not isinstance(key, str):
            raise MaskError(f"the mask's keys must be parameter names, and one is {key!r}")
        name = f"{prefix}.{key}".strip(".")
        if isinstance(value, Mapping):
            yield from _flattened(value, name)
        elif value is not None:
            yield name, value


def _read_file(path: Path) -> Mapping[str, object]:
    """Return the masks of a packed checkpoint, or all that any other file holds."""
    if path.is_dir():
        if not folders.is_packed(path):
            problem = f"the folder has no {folders.PACKED_WEIGHTS}. `sparsetensor pack` makes one"
            raise container.unreadable_error(path, problem)
    elif path.suffix.lower() not in _SUFFIXES:
        raise MaskError(f"cannot read masks from {str(path)!r}: a mask file ends in {', '.join(_SUFFIXES)}")
    elif path.suffix.lower() != ".npz" and not container.is_safetensors(path):
        return pickles.read_torch(path)
    with sources.opened(sources.Source(path), limit_packed=False) as checkpoint:
        entries = checkpoint.contents.entries
        packed = [name for name, entry in entries.items() if entry.nnz is not None]
        if packed or checkpoint.is_packed:
            return {name: DeferredMask(cast(SparseTensor, entries[name].read())) for name in packed}
        return {name: entry.read() for name, entry in entries.items()}
