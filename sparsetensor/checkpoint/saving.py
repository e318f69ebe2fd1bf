"""`save` and `load`: a model's state as a packed safetensors file."""

import os
from typing import Any, TypeVar

import torch
from torch import nn

from ..files import packed
from ..files.contents import contents_of
from ..masks.live import live_masks
from ..model import sharded
from ..model.distributed_module import DistributedModule
from ..model.swapping import check_model
from .loading import loading, only_tensors

Model = TypeVar("Model", bound=nn.Module)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the model's parameters and buffers, with their masks, to one safetensors file.

    The file replaces any old one only once it is complete. Tied weights are stored once. For a Pipeline, or a
    model under `fully_shard`, call it on every rank: they gather the packed values, and rank 0 writes.
    """
    check_model(model)
    if isinstance(model, DistributedModule):
        model._save(path)
    elif sharded.has_shards(model):
        sharded.on_first_rank(
            lambda state: packed.write(path, contents_of(checked_state(model, state))), model
        )
    else:
        packed.write(path, contents_of(checked_state(model)))


def load(
    model: Model,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    device: torch.device | str | None = None,
) -> Model:
    """Fill a dense, sparse or meta-device model from a packed file, in place, and return it.

    Each parameter that is packed in the file becomes packed, with the file's mask. Parameters keep their
    identity, ties, dtype and device. At most one packed weight at a time is dense.

    Args:
        path: a file from `save` or `sparsetensor pack`, or a folder from the latter.
        strict: whether names that only the file or only the model has are an error.
        device: where parameters and buffers go that are on the meta device. By default, the CPU.

    Raises:
        ValueError: the file is damaged, foreign or newer, or does not fit the model. Nothing has changed.
    """
    check_model(model)
    if isinstance(model, DistributedModule):
        model._load(path, strict)
    else:
        loading(model, path, strict, torch.device("cpu" if device is None else device), {})()
    return model


def checked_state(model: nn.Module, state: dict[str, Any] | None = None) -> dict[str, Any]:
    """The model's state, or the one that was gathered from it, if a file can hold it."""
    if (live := next(live_masks(model), None)) is not None:
        raise ValueError(
            f"PyTorch's pruning is still masking {live.name!r}, and the file would fit no plain model: call "
            "sparsetensor.sparsify(model) first"
        )
    return only_tensors(model.state_dict(keep_vars=True) if state is None else state)
