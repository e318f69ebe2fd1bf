"""Reading masks in any supported form, from memory or from a file, into one flat dict."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import MaskError
from ..files import container, folders, packed, pickles, sources
from ..files.contents import Contents
from ..files.sources import names_split_by_prune
from ..tensor import SparseTensor, raw

Masks = Mapping[str, object] | str | os.PathLike[str]


class DeferredMask:
    """A packed tensor's mask, expanded only after its shape is checked, since a file may claim any shape."""

    def __init__(self, tensor: SparseTensor) -> None:
        self.tensor = tensor


def keyed_masks(masks: Masks) -> dict[str, object]:
    """Return each mask under its dotted key. Neither keys nor masks have been checked against a model.

    Of a state dict of `torch.nn.utils.prune`, or of a packed model, only the masks are returned.
    """
    if isinstance(masks, str | os.PathLike):
        masks = _read_file(Path(masks))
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
    try:
        if path.is_dir():
            if not folders.is_packed(path):
                raise container.unreadable_error(
                    path,
                    f"the folder has no {folders.PACKED_WEIGHTS}. `sparsetensor pack` makes one",
                )
            with sources.opened(sources.Source(path), limit_packed=False) as checkpoint:
                return _masks_in(checkpoint.contents)
        suffix = path.suffix.lower()
        if suffix in pickles.TORCH_SUFFIXES and not container.is_safetensors(path):
            return pickles.read_torch(path)
        if suffix == ".npz":
            return pickles.read_npz(path)
        if suffix in (".safetensors", *pickles.TORCH_SUFFIXES):
            with container.opened(path) as file:
                if not packed.is_packed(file):
                    return {name: file.read(name) for name in file.specs}
                return _masks_in(packed.contents_in(file, path))
    except ValueError as error:
        raise MaskError(str(error)) from None
    known = ", ".join([*pickles.TORCH_SUFFIXES, ".npz"])
    raise MaskError(f"cannot read masks from {str(path)!r}: a mask file ends in {known} or .safetensors")


def _masks_in(contents: Contents) -> Mapping[str, object]:
    tensors = {name: entry.read() for name, entry in contents.entries.items() if entry.nnz is not None}
    return {name: DeferredMask(t) for name, t in tensors.items() if isinstance(t, SparseTensor)}
