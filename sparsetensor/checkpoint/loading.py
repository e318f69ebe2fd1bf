"""`load`: filling a model from a checkpoint. The model changes only after every tensor has been read."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ..base import text
from ..base.names import NameIndex
from ..files import sources
from ..files.contents import Contents, Entry
from ..files.sources import Source
from ..model import bare_values, sharded, stale_layers
from ..model.distributed_module import DistributedModule
from ..model.swapping import (
    can_change_mask_in_place,
    check_model,
    check_swappable,
    converting,
    make_packed,
    make_plain,
)
from ..tensor import SparseTensor
from ..tensor.checks import DTYPES
from ..tensor.geometry import compact_strides
from ..tensor.packing import pattern_in
from ..tensor.subclass import pack
from .repacking import packed_if_pruned
from .saving import check_storable

Model = TypeVar("Model", bound=nn.Module)


def load(
    model: Model,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    device: torch.device | str | None = None,
    key: str | None = None,
    variant: str | None = None,
) -> Model:
    """Fill a model from a checkpoint, in place, and return it.

    Each parameter that is packed in the file becomes packed, with the file's mask. Parameters keep their
    identity, ties, dtype and device. At most one packed weight at a time is dense. From a checkpoint that is
    not packed, the weights that look pruned are packed, as by `sparsetensor pack`. No code from the file is
    run.

    Args:
        model: a dense or packed model, which may be on the meta device. For a Pipeline or a sharded
            model, call this on every rank. Each rank keeps only its own part.
        path: a file from `save`, `sparsetensor pack`, `torch.save` or safetensors, or a model's folder.
        strict: whether names that only the file or only the model has are an error.
        device: the device for parameters and buffers that are on the meta device. By default, the CPU.
        key: which state dict to take from a file that holds several, such as "ema".
        variant: which weights to take from a folder that holds several, such as "fp16".

    Raises:
        ValueError: the file is damaged, is in an unknown or newer format, holds several models, or does not
            fit the model. Nothing has changed.

    Example:
        >>> model = nn.Linear(10, 10)
        >>> st.save(st.sparsify(model, st.pruning.magnitude(model, 0.9)), "model.safetensors")
        >>> st.load(nn.Linear(10, 10, device="meta"), "model.safetensors").weight.nnz
        10
    """
    check_model(model)
    path = Source(Path(path), key, variant)
    if isinstance(model, DistributedModule):
        model._load(path, strict)
    else:
        install = prepare_load(
            model, path, strict=strict, device=torch.device("cpu" if device is None else device), elsewhere={}
        )
        install()
    return model


def prepare_load(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    strict: bool,
    device: torch.device,
    elsewhere: Mapping[str, str | None],
) -> Callable[[], None]:
    """Read and check everything that `load` needs, and return a function that then changes the model.

    A pipeline's ranks can thus agree that all have read their parts before any of them changes.

    Args:
        model, path, strict, device: as for `load`. A `Source` as the path also carries `key` and `variant`.
        elsewhere: has a key for each state dict name that only other ranks hold. If that tensor is tied to
            one of this model's tensors, the value is this model's name for it. Otherwise the value is None.
    """
    source = path if isinstance(path, Source) else Source(Path(path))
    with converting(model), sources.opened(source, limit_packed=False) as file:
        weights = sharded.weights_by_id(model)
        with stale_layers.tolerated(model):
            state = model.state_dict(keep_vars=True)
        for name in list(filter(bare_values.is_digest, state)):
            del state[name]
        check_storable({name: sharded.local_part(value) for name, value in state.items()})
        # A sharded parameter is matched by a stand-in that has the whole weight's shape.
        stand_ins = {key: w.stand_in() for key, w in weights.items() if sharded.is_shard(w.parameter)}
        shards: dict[int, Any] = {id(like): weights[key] for key, like in stand_ins.items()}
        state.update({name: stand_ins[id(old)] for name, old in state.items() if id(old) in stand_ins})
        entries = _match_entries(model, state, file.contents, source.path, strict=strict, elsewhere=elsewhere)
        if not file.is_packed:
            entries = {name: list(map(packed_if_pruned, found)) for name, found in entries.items()}
        fills = []
        for name in [name for name in entries if id(state[name]) in shards]:
            fills.append(shards[id(state[name])].prepare_load(_read_tied(name, entries.pop(name))))
        swapped = [name for name, (first, *_) in entries.items() if _needs_swap(state[name], first)]
        check_swappable((name, state[name]) for name in swapped)
        loaded = {
            name: _like(state[name], _read_tied(name, found), device) for name, found in entries.items()
        }

    def install() -> None:
        with converting(model):
            while fills:
                fills.pop(0)()
            for name, tensor in loaded.items():
                _change_type(name, state[name], tensor)
            # The modules copy the rest themselves, so that their hooks run.
            by_identity = {id(state[name]): tensor for name, tensor in loaded.items()}
            rest = {name: by_identity[id(old)] for name, old in state.items() if id(old) in by_identity}
            for name in state.keys() - rest.keys():
                del state[name]
            # `state` is reused, because a new dict would lack its `_metadata`, the modules' version numbers.
            state.update(rest)
            model.load_state_dict(state, strict=False)

    return install


def _match_entries(
    model: nn.Module,
    state: Mapping[str, torch.Tensor],
    contents: Contents,
    path: Path,
    *,
    strict: bool,
    elsewhere: Mapping[str, str | None],
) -> dict[str, list[Entry]]:
    """Return the file's entries for each of the model's tensors, under the first of its names that matched.

    A tensor has several entries if it is tied in the model but not in the file.
    """
    names, prefix = NameIndex({**elsewhere, **state}), getattr(model, "base_model_prefix", "")
    file = repr(str(path))
    entries: dict[str, list[Entry]] = {}
    first_names: dict[int, str] = {}
    unknown = []
    for key in (*contents.entries, *contents.ties):
        # Some Hugging Face checkpoints hold only the base model, without the head. Their keys lack the
        # `base_model_prefix`, such as "transformer".
        name = names.find(key, f"{prefix}.{key}")
        if name is None:
            if not _is_obsolete(model, key):
                unknown.append(key)
            continue
        if (name := elsewhere.get(name, name)) is None:  # Only other ranks hold this tensor.
            continue
        entry = contents.entries[contents.ties.get(key, key)]
        if entry.spec.shape != state[name].shape:
            raise ValueError(
                f"{name!r} has shape {tuple(state[name].shape)}, but {entry.spec.shape} in {file}"
            )
        found = entries.setdefault(first_names.setdefault(id(state[name]), name), [])
        if entry not in found:
            found.append(entry)
    missing = [name for name, tensor in state.items() if id(tensor) not in first_names]
    if (unknown or missing) and (strict or not (entries or elsewhere)):
        lacks = [
            f"the {who} lacks {text.some_names(keys, 3)}"
            for who, keys in (("model", unknown), ("file", missing))
            if keys
        ]
        advice = ". To load the rest, pass strict=False" if entries else ""
        if prefix and unknown and missing:
            advice = ". Try sparsetensor.integrations.huggingface.from_pretrained"
        raise ValueError(f"{file} does not fit the model: {', and '.join(lacks)}{advice}")
    unsaved = [name for name, b in model.named_buffers() if b.is_meta and id(b) not in first_names]
    if unsaved and strict:
        raise ValueError(
            f"the buffer {text.some_names(unsaved, 3)} is on the meta device, and no checkpoint can fill it, "
            "because it is not in the model's state dict. Build the model under accelerate's "
            "init_empty_weights(), which computes buffers, or pass strict=False and set the buffer yourself"
        )
    return entries


def _is_obsolete(model: nn.Module, key: str) -> bool:
    """Return whether a Hugging Face model lists this key as one that only its old checkpoints hold."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in patterns)


def _can_be_packed(target: torch.Tensor) -> bool:
    return isinstance(target, nn.Parameter) and target.dtype in DTYPES


def _needs_swap(target: torch.Tensor, entry: Entry) -> bool:
    """Return whether loading the entry changes the target's type or takes it off the meta device."""
    becomes_packed = entry.nnz is not None and _can_be_packed(target)
    return target.is_meta or (becomes_packed and not can_change_mask_in_place(target))


def _read_tied(name: str, entries: list[Entry]) -> torch.Tensor:
    """Read a tensor that the file may hold under several names."""
    tensor = entries[0].read()
    for other in entries[1:]:
        if not torch.equal(tensor.to_dense(), other.read().to_dense().to(tensor.dtype)):
            raise ValueError(
                f"{name!r} is tied in the model, but the file has different values for its names"
            )
    return tensor


def _like(target: torch.Tensor, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor in the form that the target will hold. For a target on meta, move it to `device`."""
    device, stride = device if target.is_meta else target.device, compact_strides(target)
    if isinstance(tensor, SparseTensor) and _can_be_packed(target):
        return pack(tensor, pattern_in(tensor, stride), stride).to(device, target.dtype)
    if target.is_meta:
        return torch.empty_strided(target.shape, stride, dtype=target.dtype, device=device).copy_(tensor)
    return tensor


def _change_type(name: str, target: torch.Tensor, tensor: torch.Tensor) -> None:
    """Make the changes of type and device that `load_state_dict` cannot."""
    if isinstance(tensor, SparseTensor) and _can_be_packed(target):
        make_packed(name, target, tensor)
    elif target.is_meta and isinstance(target, nn.Parameter):
        make_plain(target, tensor)
    elif target.is_meta:
        torch.utils.swap_tensors(target, tensor.detach())
