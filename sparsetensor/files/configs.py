"""What a Hugging Face folder's config.json says about how its weights are stored."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base.formats import check_version

CONFIG = "config.json"
QUANT_METHOD = "sparsetensor"
FOLDER_VERSION = 2
# compressed-tensors has used each of these keys.
STORAGE_KEYS = ("quantization_config", "compression_config", "sparsity_config")
# transformers takes this key for the name of the weights' file, and leaves it out when it saves a config.
WEIGHTS_KEY = "transformers_weights"
# We put this after the name. transformers alone then refuses the folder, with an error that quotes it.
_NEEDS_IMPORT = " is packed. To load it, first run: import sparsetensor.integrations.huggingface"


def is_only_sparse(key: str, settings: object) -> bool:
    """Return whether this setting of a config describes sparse storage, and no quantization."""
    if key not in STORAGE_KEYS or not isinstance(settings, Mapping):
        return False
    if key == "sparsity_config" or settings.get("quant_method") == QUANT_METHOD:
        return True
    return "sparsity_config" in settings and not (
        settings.get("config_groups") or settings.get("transform_config") or settings.get("kv_cache_scheme")
    )


def _read(folder: Path) -> dict[str, Any]:
    """Return the folder's config. The weights can be read without one, so a bad one counts as empty."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def packed_settings(folder: Path) -> Mapping[str, Any] | None:
    """Return this library's settings in the folder's config, if it has any. "weights" names their file."""
    config = _read(folder)
    settings = config.get("quantization_config")
    if not (isinstance(settings, dict) and settings.get("quant_method") == QUANT_METHOD):
        return None
    check_version(settings, FOLDER_VERSION, "packed folder")
    return settings | {"weights": take_weights_name(config) or settings.get("weights")}


def take_weights_name(config: dict[str, Any]) -> str | None:
    """Remove what `note_storage` has written under `WEIGHTS_KEY`, and return the file that it names."""
    if not str(config.get(WEIGHTS_KEY)).endswith(_NEEDS_IMPORT):
        return None
    return str(config.pop(WEIGHTS_KEY)).removesuffix(_NEEDS_IMPORT)


def note_storage(folder: Path, weights: str) -> None:
    """Write into a folder's config that its weights are packed, in the file or under the index `weights`."""
    settings = {"quant_method": QUANT_METHOD, "version": FOLDER_VERSION}
    _write(folder, _read(folder) | {"quantization_config": settings, WEIGHTS_KEY: weights + _NEEDS_IMPORT})


def forget_storage(folder: Path) -> None:
    """Take sparse storage out of the config of a folder whose weights have been rewritten."""
    config = _read(folder)
    rest = {key: value for key, value in config.items() if not is_only_sparse(key, value)}
    take_weights_name(rest)
    if len(rest) < len(config):
        _write(folder, rest)


def _write(folder: Path, config: dict[str, Any]) -> None:
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
