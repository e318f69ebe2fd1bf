"""`save_pretrained`: writing a model as a packed Hugging Face folder."""

import copy
import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import split_state_dict_into_shards_factory
from torch import nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from ...base.names import without_call_wrappers
from ...checkpoint.saving import storable_state
from ...files import configs, folders, packed
from ...files.atomic import updating
from ...files.contents import Contents, Entry, contents_of
from ...model import sharded
from ...model.swapping import check_model
from . import conversions
from .quantizer import PackedConfig
from .stages import Blueprint, PretrainedPipeline, partly_trained

_SHARD_NAMES = "model.packed{suffix}.safetensors"
_MAX_SHARD_SIZE = "50GB"


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, max_shard_size: int | str = _MAX_SHARD_SIZE
) -> None:
    """Write a transformers model as a packed folder: its weights, config and generation config.

    A model that the folder held is replaced once the new one is complete. Its other files, such as a
    tokenizer's, stay. As in transformers, only rank 0 writes.

    Args:
        model: a model of transformers, which DDP or `torch.compile` may wrap, or what `pipeline` made of one.
            For that, and under `fully_shard` or tensor parallelism, call this on every rank.
        folder: where to write. It is made if it does not exist.
        max_shard_size: the most packed bytes in one file, such as "5GB". A larger tensor gets its own.

    Raises:
        TypeError: it is no model of transformers.
        ValueError: the model has unmerged adapters, is quantized, or has weights on the meta device.

    Example:
        >>> save_pretrained(st.prune(model, 0.5, batches), "packed-folder")  # doctest: +SKIP
    """
    check_model(model)
    if isinstance(model, PretrainedPipeline):
        model._write_weights(partial(_write_stages, model._blueprint, Path(folder), max_shard_size))
        return
    inner = _unwrapped(model)
    if inner in partly_trained:
        raise ValueError("a pipeline has trained only this rank's stage of the model: save the pipeline")

    def write(state: dict[str, torch.Tensor] | None = None) -> None:
        named = {without_call_wrappers(name): tensor for name, tensor in storable_state(inner, state).items()}
        entries = contents_of(conversions.to_store(inner, named)).entries
        _write_folder(inner, Path(folder), max_shard_size, entries)

    if sharded.has_shards(inner):
        sharded.write_on_first_rank(inner, write)
    elif not (dist.is_available() and dist.is_initialized() and dist.get_rank() > 0):
        write()


def _write_stages(blueprint: Blueprint, folder: Path, max_shard_size: int | str, contents: Contents) -> None:
    """Write the folder of a pipeline, from all its stages' tensors."""
    entries = {without_call_wrappers(name): entry for name, entry in contents.by_every_name().items()}
    _refuse_adapters(entries)
    entries |= contents_of(blueprint.shared_buffers).by_every_name()
    _write_folder(
        blueprint.skeleton, folder, max_shard_size, {name: entries[name] for name in blueprint.stored_names}
    )


def _refuse_adapters(names: Iterable[str]) -> None:
    if any(".base_layer." in name for name in names):
        raise ValueError(
            "the model has adapters, and a packed folder holds none: call merge_and_unload() first, or save "
            "the adapter alone with the model's own save_pretrained"
        )


def _unwrapped(model: nn.Module) -> PreTrainedModel:
    """Return the model of transformers inside any wrappers, if a packed folder can hold it."""
    _refuse_adapters(name for name, _ in model.named_parameters())
    inner = model
    while not isinstance(inner, PreTrainedModel):
        children = dict(inner.named_children())
        if list(children) not in (["module"], ["_orig_mod"]):
            raise TypeError(
                f"save_pretrained takes a model of transformers, not a {type(inner).__name__}: use "
                "sparsetensor.save"
            )
        (inner,) = children.values()
    quantization = getattr(inner.config, "quantization_config", None)
    if quantization and not configs.is_only_sparse("quantization_config", dict(quantization)):
        raise ValueError("the model is quantized, and a packed folder holds only floating-point weights")
    return inner


def _write_folder(
    model: PreTrainedModel, folder: Path, max_shard_size: int | str, state: Mapping[str, Entry]
) -> None:
    """Write the folder of a model, from the tensors to store under their names in it."""
    entries = conversions.as_stored(model, state, conversions.transforms_of(model)).entries
    write_stored(model, folder, entries, max_shard_size)


def write_stored(
    model: PreTrainedModel,
    folder: Path,
    entries: dict[str, Entry],
    max_shard_size: int | str = _MAX_SHARD_SIZE,
) -> None:
    """Write the folder of a model, from tensors that have their names on disk already."""
    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=packed.stored_bytes,
        filename_pattern=_SHARD_NAMES,
        max_shard_size=max_shard_size,
    )
    with updating(folder, folders.model_files, last=configs.CONFIG) as draft:
        _write_configs(model, draft, folders.PACKED_INDEX if split.is_sharded else folders.PACKED_WEIGHTS)
        for file, names in split.filename_to_tensors.items():
            packed.write(draft / file, Contents({name: entries[name] for name in names}, {}))
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            text = json.dumps(index, indent=2, sort_keys=True) + "\n"
            (draft / folders.PACKED_INDEX).write_text(text, encoding="utf-8")


def _write_configs(model: PreTrainedModel, folder: Path, weights: str) -> None:
    config = copy.deepcopy(model.config)
    for key in configs.STORAGE_KEYS:
        vars(config).pop(key, None)
    config.quantization_config, config.dtype = PackedConfig(weights=weights), model.dtype
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        # Its own `save_pretrained` refuses what many published models have, such as an unused temperature.
        model.generation_config.to_json_file(
            folder / "generation_config.json", keys_to_pop=["compile_config"]
        )
