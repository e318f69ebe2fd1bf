"""Reading and writing the settings in a Hugging Face config.json that say how the weights are stored.

docs/reference/formats.md defines the format of a packed folder.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base.formats import check_version

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
# PEFT writes this file, so a folder that contains it holds an adapter.
ADAPTER_CONFIG = "adapter_config.json"
QUANT_METHOD = "sparsetensor"
FOLDER_VERSION = 2
# compressed-tensors has used each of these keys.
STORAGE_KEYS = ("quantization_config", "compression_config", "sparsity_config")
# transformers reads the weight file's name from this key, and drops the key when it saves a config.
WEIGHTS_KEY = "transformers_weights"
# This text is appended to that file name. If the integration has not been imported, transformers rejects the
# name with an error that quotes it, and so tells the user what to do.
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
    """Return the folder's config. A missing or invalid one counts as empty: the weights do not need it."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def packed_settings(folder: Path) -> Mapping[str, Any] | None:
    """Return sparsetensor's settings in the folder's config, if any. "weights" names the weight file."""
    config = _read(folder)
    settings = config.get("quantization_config")
    if not (isinstance(settings, dict) and settings.get("quant_method") == QUANT_METHOD):
        return None
    check_version(settings, FOLDER_VERSION, "packed folder")
    return settings | {"weights": pop_weights_name(config) or settings.get("weights")}


def pop_weights_name(config: dict[str, Any]) -> str | None:
    """Remove the entry that `mark_packed` wrote under `WEIGHTS_KEY`, and return its file name."""
    if not str(config.get(WEIGHTS_KEY)).endswith(_NEEDS_IMPORT):
        return None
    return str(config.pop(WEIGHTS_KEY)).removesuffix(_NEEDS_IMPORT)


def mark_packed(folder: Path, weights: str) -> None:
    """Record in a folder's config that the weights are packed. `weights` names their file or index."""
    settings = {"quant_method": QUANT_METHOD, "version": FOLDER_VERSION}
    _write(folder, _read(folder) | {"quantization_config": settings, WEIGHTS_KEY: weights + _NEEDS_IMPORT})


def remove_sparse_settings(folder: Path) -> None:
    """Remove the sparse storage settings from the config of a folder whose weights were rewritten."""
    config = _read(folder)
    rest = {key: value for key, value in config.items() if not is_only_sparse(key, value)}
    pop_weights_name(rest)
    if len(rest) < len(config):
        _write(folder, rest)


def _write(folder: Path, config: dict[str, Any]) -> None:
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
