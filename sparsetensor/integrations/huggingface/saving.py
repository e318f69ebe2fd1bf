"""`save_pretrained`: writing a model as a packed Hugging Face folder."""

import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from ...base.names import without_call_wrappers
from ...checkpoint.gathering import Describer, write_on_first_rank
from ...checkpoint.saving import storable_state
from ...files import configs
from ...files.contents import Contents, contents_of
from ...model import sharded
from ...model.swapping import check_model
from ...pruning.model_state import unwrapped
from . import conversions
from .stages import ModelInfo, PretrainedPipeline
from .writing import MAX_SHARD_SIZE, refuse_adapters, stored_entries, write_stored


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, max_shard_size: int | str = MAX_SHARD_SIZE
) -> None:
    """Write a transformers model as a packed folder: its weights, config and generation config.

    A model that is already in the folder is replaced once the new one is complete. The folder's other files,
    such as the tokenizer's, are kept. As in transformers, only rank 0 writes. Under DDP the other ranks
    return at once, so call `torch.distributed.barrier()` before they read the folder.

    Args:
        model: a transformers model, optionally wrapped by DDP or `torch.compile`, or the result of
            `pipeline`. For a pipeline, and under `fully_shard` or tensor parallelism, call this on every
            rank.
        folder: where to write. It is made if it does not exist.
        max_shard_size: the maximum size of one file, such as "5GB". A larger tensor gets a file of its own.

    Raises:
        TypeError: `model` is not a transformers model.
        ValueError: the model has unmerged adapters, is quantized, or has weights on the meta device. Or
            the folder holds an adapter.

    Example:
        >>> save_pretrained(st.prune(model, 0.5, batches), "packed-folder")  # doctest: +SKIP
    """
    check_model(model)
    if isinstance(model, PretrainedPipeline):
        model._write_weights(partial(_write_stages, model._model_info, Path(folder), max_shard_size))
        return
    inner = _checked_model(model)

    def write(state: dict[str, torch.Tensor], describe: Describer = contents_of) -> None:
        write_stored(inner, Path(folder), stored_entries(inner, state, describe), max_shard_size)

    if sharded.has_shards(inner):
        write_on_first_rank(inner, write)
        return
    state = storable_state(inner)  # A model that cannot be saved raises on every rank.
    if not (dist.is_available() and dist.is_initialized() and dist.get_rank() > 0):
        write(state)


def _write_stages(model_info: ModelInfo, folder: Path, max_shard_size: int | str, contents: Contents) -> None:
    """Write the folder of a pipeline, from all its stages' tensors."""
    entries = {without_call_wrappers(name): entry for name, entry in contents.by_every_name().items()}
    refuse_adapters(entries)
    entries |= contents_of(model_info.shared_buffers).by_every_name()
    model, state = model_info.skeleton, {name: entries[name] for name in model_info.stored_names}
    write_stored(model, folder, conversions.as_stored(model, state), max_shard_size)


def _checked_model(model: nn.Module) -> PreTrainedModel:
    """Return the transformers model inside DDP and `torch.compile`. Raise if it cannot be stored packed."""
    refuse_adapters(name for name, _ in model.named_parameters())
    if not isinstance(inner := unwrapped(model), PreTrainedModel):
        raise TypeError(
            f"save_pretrained takes a transformers model, not a {type(inner).__name__}: use sparsetensor.save"
        )
    quantization = getattr(inner.config, "quantization_config", None)
    if quantization and not configs.is_only_sparse("quantization_config", dict(quantization)):
        raise ValueError("the model is quantized, and a packed folder holds only floating-point weights")
    return inner
