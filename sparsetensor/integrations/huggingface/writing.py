"""Writing a packed folder, for both our `save_pretrained` function and the model's own method.

A pickled model names `OwnSave` by this module's path, so it must stay importable from here.
"""

import copy
import json
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, split_state_dict_into_shards_factory
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from ...base.names import without_call_wrappers
from ...checkpoint.gathering import Describer
from ...checkpoint.saving import storable_state
from ...files import configs, folders, packed
from ...files.atomic import updating
from ...files.contents import Contents, Entry, contents_of
from ...model import sharded
from ...tensor import SparseTensor
from . import conversions

MAX_SHARD_SIZE = "50GB"


class OwnSave:
    """The `save_pretrained` of a model that was loaded packed, which Trainer and `push_to_hub` call.

    It is an attribute of the model, because transformers' extension point for saving, a quantizer, never
    receives the `state_dict` argument. It holds a weak reference to the model, so that `del model` frees the
    weights at once. In `from_pretrained(a).save_pretrained(b)` the model is gone before the call, and a
    shallow copy, which shares its modules and its config, is saved in its place.
    """

    def __init__(self, model: PreTrainedModel, shallow_copy: PreTrainedModel | None = None) -> None:
        self._model = weakref.ref(model)
        self._shallow_copy = copy.copy(model) if shallow_copy is None else shallow_copy

    def __call__(self, *args: Any, **options: Any) -> None:
        _own_save(self._model() or self._shallow_copy, *args, **options)

    def __reduce__(self) -> tuple[type["OwnSave"], tuple[PreTrainedModel, PreTrainedModel]]:
        return OwnSave, (self._model() or self._shallow_copy, self._shallow_copy)


def _own_save(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, torch.Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str | None = MAX_SHARD_SIZE,
    variant: str | None = None,
    **options: Any,
) -> None:
    """Save like `PreTrainedModel.save_pretrained`, but keep packed weights packed."""
    folder, max_shard_size = Path(save_directory), max_shard_size or MAX_SHARD_SIZE
    stock = partial(
        type(model).save_pretrained, model, state_dict=state_dict, max_shard_size=max_shard_size, **options
    )
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers saves the adapter alone.
        stock(folder, is_main_process, push_to_hub=push_to_hub, variant=variant)
        return
    if sharded.has_shards(model):
        raise RuntimeError(
            "the model's own save_pretrained cannot gather packed shards: call "
            "sparsetensor.integrations.huggingface.save_pretrained(model, folder) on every rank"
        )
    if variant is not None:
        raise ValueError("a model that was loaded packed is saved without a variant: name another folder")
    state = model.state_dict() if state_dict is None else state_dict
    if not model.should_save_on_this_rank(is_main_process):
        return
    if any(isinstance(t, SparseTensor) for t in state.values()):
        # Trainer resumes only from a file with transformers' standard name.
        write_stored(model, folder, stored_entries(model, state), max_shard_size, folders.DENSE_WEIGHTS)
    else:
        with _replacing_model(folder) as draft:
            stock(draft)
            configs.remove_sparse_settings(draft)
    if push_to_hub:
        _upload(folder, **options)


def _upload(folder: Path, repo_id: str | None = None, **options: Any) -> None:
    """Upload the model of a folder, without the folder's other files."""
    hub = HfApi(token=options.get("token"))
    repo = hub.create_repo(repo_id or folder.absolute().name, private=options.get("private"), exist_ok=True)
    hub.upload_folder(
        repo_id=repo.repo_id,
        folder_path=folder,
        allow_patterns=[
            configs.CONFIG,
            configs.GENERATION_CONFIG,
            *(p.name for p in folders.model_files(folder)),
        ],
        commit_message=options.get("commit_message"),
        create_pr=options.get("create_pr"),
    )


def refuse_adapters(names: Iterable[str]) -> None:
    if any(".base_layer." in name for name in names):
        raise ValueError(
            "the model has adapters, which a packed folder cannot store: call merge_and_unload() first, or "
            "save the adapter alone with the model's own save_pretrained"
        )


def stored_entries(
    model: PreTrainedModel, state: dict[str, torch.Tensor], describe: Describer = contents_of
) -> dict[str, Entry]:
    """Describe a state dict of the model under the names that it has on disk."""
    named = {without_call_wrappers(name): tensor for name, tensor in storable_state(model, state).items()}
    refuse_adapters(named)
    return conversions.as_stored(model, describe(conversions.to_store(model, named)).entries)


def write_stored(
    model: PreTrainedModel,
    folder: Path,
    entries: Mapping[str, Entry],
    max_shard_size: int | str = MAX_SHARD_SIZE,
    file_name: str = folders.PACKED_WEIGHTS,
) -> None:
    """Write a model's folder from entries that already have their stored names."""
    split = split_state_dict_into_shards_factory(
        dict(entries),
        get_storage_size=packed.stored_bytes,
        filename_pattern=file_name.replace(".safetensors", "{suffix}.safetensors"),
        max_shard_size=max_shard_size,
    )
    index_name = f"{file_name}.index.json"
    with _replacing_model(folder) as draft:
        _write_configs(model, draft)
        configs.mark_packed(draft, index_name if split.is_sharded else file_name)
        for file, names in split.filename_to_tensors.items():
            packed.write(draft / file, Contents({name: entries[name] for name in names}, {}))
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            text = json.dumps(index, indent=2, sort_keys=True) + "\n"
            (draft / index_name).write_text(text, encoding="utf-8")


@contextmanager
def _replacing_model(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files replace the model in `folder` once the block has ended."""
    if (folder / configs.ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{str(folder)!r} holds an adapter, which transformers would add to this model when it loads the "
            "folder. Save the model to another folder, or move the adapter's files away"
        )
    with updating(folder, folders.model_files, last=configs.CONFIG) as draft:
        yield draft


def _write_configs(model: PreTrainedModel, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    for key in configs.STORAGE_KEYS:
        vars(config).pop(key, None)
    config.dtype, config.architectures = model.dtype, [type(model).__name__.removeprefix("FSDP")]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        # `GenerationConfig.save_pretrained` rejects settings that many published models have, such as an
        # unused temperature.
        model.generation_config.to_json_file(
            folder / configs.GENERATION_CONFIG, keys_to_pop=["compile_config"]
        )
