"""`from_pretrained`: loading any pruned Hugging Face checkpoint as a packed model."""

import copy
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file, has_file

from ...errors import SparsityWarning
from ...files import configs, folders
from .quantizer import PackedConfig, has_packed_weights
from .weight_loader import WeightLoader, postponing

# These options locate the files, so they are needed to load both the config and the weights.
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def from_pretrained(
    name_or_folder: str | os.PathLike[str], model_class: type[Any] | None = None, **options: Any
) -> PreTrainedModel:
    """Load a pruned model packed, without ever holding it dense.

    It reads packed folders, compressed-tensors' sparse ones, and ordinary checkpoints. In an ordinary
    checkpoint, each weight is packed to its nonzero entries, unless it has too few zeros to become smaller.

    Args:
        name_or_folder: a model's name on the Hugging Face hub, or its folder.
        model_class: a class such as `AutoModelForSequenceClassification`. By default, the class that saved
            the checkpoint.
        **options: options of transformers' `from_pretrained`, such as `dtype`, `device_map` and `revision`.

    Raises:
        OSError: the model or its files cannot be found.
        ValueError: the checkpoint is damaged, quantized or of a newer format.

    Example:
        >>> model = from_pretrained("packed-folder", dtype=torch.bfloat16)  # doctest: +SKIP
    """
    loaded = _load(os.fspath(name_or_folder), model_class, **options)
    if not has_packed_weights(loaded[0] if options.get("output_loading_info") else loaded):
        warnings.warn(
            f"nothing was packed, since no weight of {os.fspath(name_or_folder)!r} has enough zeros: prune "
            "it with sparsetensor.prune(model, sparsity, batches)",
            SparsityWarning,
            stacklevel=2,
        )
    return loaded  # type: ignore[no-any-return]


@contextmanager
def without_weights(
    name_or_folder: str | os.PathLike[str], **options: Any
) -> Iterator[tuple[PreTrainedModel, WeightLoader]]:
    """Yield a model whose parameters are placeholders, and the loader that can read the real ones."""
    loaders: list[WeightLoader] = []
    try:
        before = postponing.set(loaders)
        try:
            model = _load(os.fspath(name_or_folder), **options)
        finally:
            postponing.reset(before)
        yield model, loaders[0]
    finally:
        for loader in loaders:
            loader.close()


def _load(name: str, model_class: type[Any] | None = None, **options: Any) -> Any:
    if options.get("quantization_config") is not None or options.get("gguf_file") is not None:
        raise ValueError(
            "packed weights cannot be quantized too: leave quantization_config and gguf_file out"
        )
    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
    if options.get("variant") is None:
        folders.check_one_model(Path(name, options.get("subfolder", "")))
    config, options = _config(name, options, hub_options)
    config.name_or_path = ""  # The file is chosen here, so the quantizer must not look for one.
    config.quantization_config = PackedConfig(
        weights=_packed_weights(name, config, options, hub_options)
    ).to_dict()
    return (model_class or saved_class(config)).from_pretrained(name, config=config, **options)


def _config(
    name: str, options: dict[str, Any], hub_options: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """Load the config with its options, such as `num_labels`. Return it and the options for the model."""
    config = options.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        return copy.deepcopy(config), options
    folder = Path(name, options.get("subfolder", ""))
    if (Path(name).is_absolute() or name.startswith(".")) and not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {str(folder)!r}")
    if config is None and folder.is_dir() and not (folder / configs.CONFIG).exists():
        advice = "For weights alone, use sparsetensor.load"
        if (folder / configs.ADAPTER_CONFIG).exists():
            advice = "Load the adapter's base model, and then call peft's PeftModel.from_pretrained"
        raise FileNotFoundError(f"{str(folder)!r} has no {configs.CONFIG}. {advice}")
    shared = hub_options | {
        key: options[key] for key in ("trust_remote_code", "code_revision") if key in options
    }
    dtypes = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    config, unused = AutoConfig.from_pretrained(config or name, return_unused_kwargs=True, **options)
    return config, unused | shared | dtypes


def _packed_weights(
    name: str, config: PreTrainedConfig, options: dict[str, Any], hub_options: dict[str, Any]
) -> str | None:
    """Remove the sparse storage settings from the config, and return the packed weight file, if any."""
    named, is_ours = configs.pop_weights_name(vars(config)), False
    for part in (config, config.get_text_config(decoder=True)):
        for key in configs.STORAGE_KEYS:
            settings = dict(vars(part).pop(key, None) or {})
            if settings and not configs.is_only_sparse(key, settings):
                method = settings.get("quant_method", key)
                raise ValueError(
                    f"{name!r} is quantized ({method}), and only floating-point weights are packed"
                )
            if settings.get("quant_method") == configs.QUANT_METHOD:
                named, is_ours = PackedConfig(**settings).weights or named, True
    candidates = [file for file in folders.PACKED_FILES if named in (None, file)]
    for file in candidates if options.get("variant") is None else ():
        try:
            cached_file(name, file, **hub_options)
        except OSError:
            continue  # The file is absent, or transformers will hit the same error and report it.
        if named or not _has_standard_weights(name, **hub_options):
            return file
        if not is_ours:  # Uploading to the hub does not delete older files.
            raise folders.two_models_error(name)
    return None


def _has_standard_weights(
    name: str, subfolder: str = "", force_download: bool = False, **options: Any
) -> bool:
    files = (PurePosixPath(subfolder, file) for file in (folders.DENSE_WEIGHTS, folders.DENSE_INDEX))
    return any(has_file(name, str(file), **options) for file in files)


def saved_class(config: PreTrainedConfig) -> type[Any]:
    """Return the class that wrote the checkpoint, or the Auto class that finds it in the model's own code."""
    for saved in config.architectures or ():
        own_code = {
            auto: code for auto, code in getattr(config, "auto_map", {}).items() if f".{saved}" in code
        }
        for name in (*own_code, saved):
            found = getattr(transformers, name, None)
            if isinstance(found, type) and (
                issubclass(found, PreTrainedModel) or name.startswith("AutoModel")
            ):
                return found
    raise ValueError(
        f"the config names no class that transformers has (its architectures are {config.architectures}): "
        "pass one, as in from_pretrained(name, AutoModelForCausalLM)"
    )
