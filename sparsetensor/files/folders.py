"""Hugging Face model folders: which files hold the weights, and which go along with them."""

import json
from pathlib import Path

from .container import unreadable_error

# The name differs, so that `from_pretrained` fails on a packed folder and initialises nothing afresh.
PACKED_WEIGHTS = "model.packed.safetensors"
DENSE_WEIGHTS = "model.safetensors"

_WEIGHT_FILES = (PACKED_WEIGHTS, DENSE_WEIGHTS, "pytorch_model.bin")
# These hold the same weights for other frameworks.
_OTHER_FORMATS = (".h5", ".msgpack", ".onnx", ".ot", ".tflite", ".gguf")


def packed_file(path: Path) -> Path:
    """Return the packed weights file of a folder. Any other path is returned as it is."""
    if path.is_dir() and not (path / PACKED_WEIGHTS).exists():
        raise unreadable_error(
            path, f"the folder has no {PACKED_WEIGHTS}. Make one that has, with `sparsetensor pack`"
        )
    return path / PACKED_WEIGHTS if path.is_dir() else path


def weight_files(folder: Path) -> list[Path]:
    """Return the folder's one weights file, or all its shards. A packed file is preferred to a dense one."""
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in _shards(index)]
    raise unreadable_error(
        folder, f"the folder holds none of {', '.join(_WEIGHT_FILES)}, and no index of shards"
    )


def _shards(index: Path) -> list[str]:
    """Return the file names that an index of shards lists."""
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        all_in_folder = all(Path(shard).name == shard for shard in shards)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise unreadable_error(index, "it is not an index of shards") from None
    if not all_in_folder:
        raise unreadable_error(index, "it names a shard outside its folder")
    return shards


def non_weight_files(folder: Path) -> list[Path]:
    """Return the folder's files that hold no weights, such as the configuration and the tokenizer."""

    def holds_weights(name: str) -> bool:
        is_pytorch = name.startswith(("model", "pytorch_model")) and name.removesuffix(
            ".index.json"
        ).endswith((".safetensors", ".bin"))
        return is_pytorch or name.endswith(_OTHER_FORMATS)

    weights = weight_files(folder)
    files = (path for path in sorted(folder.iterdir()) if path.is_file() and path not in weights)
    return [path for path in files if not holds_weights(path.name)]
