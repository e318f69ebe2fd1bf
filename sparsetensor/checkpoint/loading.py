"""Filling a model from a packed file: matching names, reading, and only then changing anything."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..base.names import Names
from ..files import container, packed
from ..files.contents import Contents, Entry
from ..files.folders import packed_file
from ..model import sharded
from ..model.swapping import changes_in_place, check_swappable, converting, make_packed, make_plain
from ..tensor import SparseTensor
from ..tensor.geometry import compact_strides
from ..tensor.packing import pack, pattern_in
from ..tensor.subclass import DTYPES


def loading(
    model: nn.Module,
    path: str | os.PathLike[str],
    strict: bool,
    device: torch.device,
    elsewhere: Mapping[str, str | None],
) -> Callable[[], None]:
    """Read and check everything, and return what changes the model.

    `elsewhere` has the names that other ranks hold, each with this model's name for the same tensor, if any.
    """
    path = packed_file(Path(path))
    with converting(model), container.opened(path) as file:
        sharded.refuse(model, "load the model first")
        state = only_tensors(model.state_dict(keep_vars=True))
        entries = _assign(model, state, elsewhere, packed.contents_in(file, path), strict, f"{str(path)!r}")
        swapped = [name for name, found in entries.items() if _needs_swap(state[name], found[0])]
        check_swappable((name, state[name]) for name in swapped)
        loaded = {name: _read(name, state[name], found, device) for name, found in entries.items()}

    def install() -> None:
        with converting(model):
            for name, tensor in loaded.items():
                _install(name, state[name], tensor)
            # The rest is copied by the modules themselves, whose hooks run.
            by_identity = {id(state[name]): tensor for name, tensor in loaded.items()}
            rest = {name: by_identity[id(old)] for name, old in state.items() if id(old) in by_identity}
            for name in state.keys() - rest.keys():
                del state[name]
            state.update(rest)  # Its own dict, which carries the modules' versions.
            model.load_state_dict(state, strict=False)

    return install


def only_tensors(state: dict[str, Any]) -> dict[str, Any]:
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"{name!r} in the model's state is a {type(value).__name__}, and a safetensors file holds "
                "only tensors: use torch.save(model.state_dict(), path), which is packed too"
            )
        if nn.parameter.is_lazy(value):
            raise ValueError(f"{name!r} is lazy and has no shape yet: run one forward pass first")
        if type(value) not in (torch.Tensor, nn.Parameter, SparseTensor):
            raise TypeError(f"{name!r} is a {type(value).__name__}: convert it to a plain tensor first")
    return state


def _assign(
    model: nn.Module,
    state: dict[str, Any],
    elsewhere: Mapping[str, str | None],
    contents: Contents,
    strict: bool,
    file: str,
) -> dict[str, list[Entry]]:
    """The entries for each of the model's tensors, under the first name that the file has for it."""
    names, prefix = Names({**elsewhere, **state}), getattr(model, "base_model_prefix", "")
    entries: dict[str, list[Entry]] = {}
    first_names: dict[int, str] = {}
    unknown = []
    for key in (*contents.entries, *contents.ties):
        # Hugging Face publishes some models' weights without the head, and so without its prefix.
        name, entry = names.find(key, f"{prefix}.{key}"), contents.entries[contents.ties.get(key, key)]
        if name is not None and name in elsewhere and (name := elsewhere[name]) is None:
            continue
        if name is None:
            if not _is_obsolete(model, key):
                unknown.append(key)
        elif entry.spec.shape != state[name].shape:
            raise ValueError(
                f"{name!r} has shape {tuple(state[name].shape)}, but {entry.spec.shape} in {file}"
            )
        elif entry not in (found := entries.setdefault(first_names.setdefault(id(state[name]), name), [])):
            found.append(entry)
    missing = [name for name, tensor in state.items() if id(tensor) not in first_names]
    if (unknown or missing) and (strict or not (entries or elsewhere)):
        lacks = [
            f"the {who} lacks {_some(keys)}" for who, keys in (("model", unknown), ("file", missing)) if keys
        ]
        advice = ". To load the rest, pass strict=False" if entries else ""
        raise ValueError(f"{file} does not fit the model: {', and '.join(lacks)}{advice}")
    unsaved = [name for name, b in model.named_buffers() if b.is_meta and id(b) not in first_names]
    if unsaved and strict:
        raise ValueError(
            f"no checkpoint holds the buffer {_some(unsaved)}, which is on the meta device. Build the model "
            "under accelerate's init_empty_weights(), which computes buffers, or pass strict=False and set it"
        )
    return entries


def _is_obsolete(model: nn.Module, key: str) -> bool:
    """A Hugging Face model lists the buffers that only its old checkpoints hold."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in patterns)


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _becomes_packed(target: torch.Tensor, is_packed: bool) -> bool:
    return is_packed and isinstance(target, nn.Parameter) and target.dtype in DTYPES


def _needs_swap(target: torch.Tensor, entry: Entry) -> bool:
    return target.is_meta or (_becomes_packed(target, entry.nnz is not None) and not changes_in_place(target))


def _read(name: str, target: torch.Tensor, entries: list[Entry], device: torch.device) -> torch.Tensor:
    """In the form in which the target will hold it."""
    tensor = entries[0].read()
    for other in entries[1:]:
        if not torch.equal(tensor.to_dense(), other.read().to_dense().to(tensor.dtype)):
            raise ValueError(
                f"{name!r} is tied in the model, but the file has different values for its names"
            )
    device, stride = device if target.is_meta else target.device, compact_strides(target)
    if _becomes_packed(target, isinstance(tensor, SparseTensor)):
        assert isinstance(tensor, SparseTensor)
        return pack(tensor, pattern_in(tensor, stride), stride).to(device, target.dtype)
    if target.is_meta:
        return torch.empty_strided(target.shape, stride, dtype=target.dtype, device=device).copy_(tensor)
    return tensor


def _install(name: str, target: torch.Tensor, tensor: torch.Tensor) -> None:
    """Make the changes of type and device that `load_state_dict` cannot."""
    if _becomes_packed(target, isinstance(tensor, SparseTensor)):
        assert isinstance(tensor, SparseTensor)
        make_packed(name, target, tensor)
    elif target.is_meta and isinstance(target, nn.Parameter):
        make_plain(target, tensor)
    elif target.is_meta:
        torch.utils.swap_tensors(target, tensor.detach())
