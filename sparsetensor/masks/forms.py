"""Reducing a dict of masks, nested or inside a state dict, or a file with one, to keys and masks."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import MaskError
from ..files import container, folders, packed, pickles
from ..files.sources import prune_pairs
from ..tensor import SparseTensor

Masks = Mapping[str, Any] | str | os.PathLike[str]


class MaskOf:
    """Stands for a packed tensor's mask, which is not made until its shape has been checked."""

    def __init__(self, tensor: SparseTensor) -> None:
        self.tensor = tensor


def keyed_masks(masks: Masks) -> dict[str, Any]:
    if isinstance(masks, str | os.PathLike):
        masks = _read(Path(masks))
    if not isinstance(masks, Mapping):
        raise MaskError(
            "the mask must be a dict from parameter names to tensors, or a file's path, not a "
            f"{type(masks).__name__}"
        )
    if masks.keys() == {"state", "groups"}:  # The state dict of one of torch.ao's sparsifiers.
        masks = masks["state"]
    flat: dict[str, Any] = {}
    for key, mask in _flattened(masks, ""):
        if flat.setdefault(key, mask) is not mask:
            raise MaskError(f"the mask has two entries for {key!r}")
    if pairs := prune_pairs(flat):
        return {name: flat[f"{name}_mask"] for name in pairs}
    sparse = {key: value for key, value in flat.items() if isinstance(value, SparseTensor)}
    if any(
        ((t := tensor._packed.values) * (t - 1)).any() for tensor in sparse.values() if not tensor.is_meta
    ):
        return {key: MaskOf(tensor) for key, tensor in sparse.items()}  # Weights, not zeros and ones.
    return flat


def _flattened(masks: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in masks.items():
        if not isinstance(key, str):
            raise MaskError(f"the mask's keys must be parameter names, and one is {key!r}")
        name = f"{prefix}.{key}".strip(".")
        if isinstance(value, Mapping):
            yield from _flattened(value, name)
        elif value is not None:
            yield name, value


def _read(path: Path) -> Mapping[str, Any]:
    try:
        path = folders.packed_file(path)
        suffix = path.suffix.lower()
        if suffix in pickles.TORCH_SUFFIXES and not container.is_safetensors(path):
            return pickles.read_torch(path)
        if suffix == ".npz":
            return pickles.read_npz(path)
        if suffix in (".safetensors", *pickles.TORCH_SUFFIXES):
            with container.opened(path) as file:
                if packed.METADATA_KEY not in file.metadata:
                    return {name: file.read(name) for name in file.specs}
                entries = packed.contents_in(file, path).entries
                return {name: MaskOf(e.read()) for name, e in entries.items() if e.nnz is not None}  # type: ignore[arg-type]
    except ValueError as error:
        raise MaskError(str(error)) from None
    known = ", ".join([*pickles.TORCH_SUFFIXES, ".npz"])
    raise MaskError(f"cannot read masks from {str(path)!r}: a mask file ends in {known} or .safetensors")
