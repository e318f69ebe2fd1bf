"""Finding the weight files of a Hugging Face model folder, and the other files to copy with them.

docs/reference/formats.md defines the format of a packed folder.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import atomic, configs
from .container import unreadable_error

# Packed weights have their own file name, so that transformers without the integration fails on a packed
# folder, and does not silently initialise the weights at random.
PACKED_WEIGHTS = "model.packed.safetensors"
PACKED_INDEX = f"{PACKED_WEIGHTS}.index.json"
DENSE_WEIGHTS = "model.safetensors"
DENSE_INDEX = f"{DENSE_WEIGHTS}.index.json"
PACKED_FILES = (PACKED_WEIGHTS, PACKED_INDEX)

_WEIGHT_FILES = (PACKED_WEIGHTS, DENSE_WEIGHTS, "pytorch_model.bin")
_SHARD = r"-\d+-of-\d+"
_VARIANT = r"(?:\.(?P<variant>[\w-]+?))?"
# A model's weights in any variant, whole or as a shard, and the index of such shards.
_WEIGHTS = re.compile(rf"(?:pytorch_)?model(?:{_SHARD})?{_VARIANT}(?:{_SHARD})?\.(?:safetensors|bin)")
_INDEX = re.compile(rf"(?:pytorch_)?model(?:\.packed)?\.(?:safetensors|bin)\.index{_VARIANT}\.json")
# These hold the same weights for other frameworks.
OTHER_FORMATS = (".h5", ".msgpack", ".onnx", ".ot", ".tflite", ".gguf")
_TOOLS_FOLDERS = (".git", ".cache")


class Weights(NamedTuple):
    """Where a model's weights are.

    Attributes:
        files: the one file, or all the shards.
        index_file: the index of the shards, if there is one.
        names: the names of the tensors that the index lists.
    """

    files: list[Path]
    index_file: Path | None = None
    names: Collection[str] = ()


def is_packed(folder: Path) -> bool:
    """Return whether a folder's files or its config say that its weights are packed."""
    return any((folder / name).exists() for name in PACKED_FILES) or bool(configs.packed_settings(folder))


def check_one_model(folder: Path) -> None:
    """Raise ValueError if a folder holds an interrupted save, or two saves of unknown order."""
    if not folder.is_dir():
        return
    if not (folder / configs.CONFIG).exists() and (waiting := atomic.unfinished_updates(folder)):
        raise ValueError(
            f"a save to {str(folder)!r} was killed while it moved its files into place. To finish it, move "
            f"the files of {str(waiting[0])!r} into that folder, or save again"
        )
    names = {path.name for path in model_files(folder)}
    has_both_kinds = len({name.startswith("model.packed") for name in names}) > 1
    if has_both_kinds and not _uses_standard_names(configs.packed_settings(folder)):
        raise two_models_error(folder)
    shards = _shards(folder / DENSE_INDEX).files if {DENSE_WEIGHTS, DENSE_INDEX} <= names else []
    if shards and all(file.is_file() and file.name != DENSE_WEIGHTS for file in shards):
        raise two_models_error(folder, f"{DENSE_WEIGHTS} and shards, as after a sharded save over that file")


def two_models_error(
    folder: object, kinds: str = "packed and ordinary weights, as after a dense save over a packed folder"
) -> ValueError:
    """Return the error for a folder that holds the weights of two saves."""
    return ValueError(f"{str(folder)!r} holds both {kinds}. Delete the older ones")


def _uses_standard_names(settings: Mapping[str, object] | None) -> bool:
    """Return whether the config belongs to a packed model that was saved under the standard file names."""
    return settings is not None and settings["weights"] not in PACKED_FILES


def weights_in(folder: Path, variant: str | None = None) -> Weights:
    """Find a folder's weights. If it has only a single variant, such as fp16, that one is the default."""
    settings, index = configs.packed_settings(folder), folder / PACKED_INDEX
    if variant is None:
        check_one_model(folder)
        if settings is not None and settings["weights"] == PACKED_INDEX and index.exists():
            return _shards(index)  # A single file beside it is older.
    files = (DENSE_WEIGHTS, PACKED_WEIGHTS) if _uses_standard_names(settings) else _WEIGHT_FILES
    if weights := _weights_of_variant(folder, files, variant):
        return weights
    named = sorted({variant for variant in _variants_by_file(folder).values() if variant})
    variants = {name: found for name in named if (found := _weights_of_variant(folder, files, name))}
    listed = ", ".join(map(repr, variants))
    if variant is not None:
        raise unreadable_error(folder, f"the folder has no variant {variant!r}. It has {listed or 'none'}")
    if len(variants) > 1:
        raise unreadable_error(
            folder, f"the folder has the variants {listed}. Choose one with --variant, or variant= in load"
        )
    if not variants:
        raise unreadable_error(
            folder,
            f"the folder holds none of {', '.join(_WEIGHT_FILES)}, and no index. "
            f"{_missing_weights_advice(folder)}",
        )
    return variants.popitem()[1]


def _missing_weights_advice(folder: Path) -> str:
    """Suggest what to pass instead of a folder that has no weights under the standard file names."""
    if any(folder.glob("*.distcp")):
        return "It is a distributed checkpoint: join it with torch's dcp_to_torch_save first"
    if any(folder.glob("zero_to_fp32.py")):
        return "It is a DeepSpeed checkpoint: join it with its zero_to_fp32.py first"
    return "Pass the file or the subfolder that holds the weights"


def _weights_of_variant(folder: Path, files: Sequence[str], variant: str | None) -> Weights | None:
    """Return the first of `files` that exists, under the name that `save_pretrained` gives the variant."""
    infix = f".{variant}" if variant else ""
    for name in files:
        stem, _, suffix = name.rpartition(".")
        if (file := folder / f"{stem}{infix}.{suffix}").is_file():
            return Weights([file])
        if (index := folder / f"{name}.index{infix}.json").is_file():
            return _shards(index)
    return None


def _shards(index: Path) -> Weights:
    """Return the files and the tensors that an index of shards lists."""
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        shards = sorted(set(weight_map.values()))
        all_in_folder = all(Path(shard).name == shard for shard in shards)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise unreadable_error(index, "it is not an index of shards") from None
    if not all_in_folder:
        raise unreadable_error(index, "it names a shard outside its folder")
    if not shards:
        raise unreadable_error(index, "it names no shard")
    return Weights([index.parent / shard for shard in shards], index, weight_map)


def model_files(folder: Path) -> list[Path]:
    """Return the weight and index files that `from_pretrained` could read, except those of variants."""
    return [path for path, variant in _variants_by_file(folder).items() if variant in (None, "packed")]


def _variants_by_file(folder: Path) -> dict[Path, str | None]:
    """Map each weight or index file in the folder to the variant in its name."""
    return {path: match["variant"] for path in folder.iterdir() if (match := _match_weights_name(path))}


def _match_weights_name(path: Path) -> re.Match[str] | None:
    return _WEIGHTS.fullmatch(path.name) or _INDEX.fullmatch(path.name)


def other_paths(folder: Path, weights: Weights) -> Iterator[tuple[Path, str | None]]:
    """Yield every path in a folder except the files of `weights`, each subfolder before its contents.

    Each path comes with the reason to leave it out of a converted folder, or with None if it should be
    copied.
    """
    waiting = [folder]
    while waiting:
        for path in sorted(waiting.pop().iterdir()):
            if path not in weights.files and path != weights.index_file:
                reason = _reason_to_skip(path, is_top=path.parent == folder)
                yield path, reason
                if reason is None and path.is_dir():
                    waiting.append(path)


def _reason_to_skip(path: Path, *, is_top: bool) -> str | None:
    if path.is_dir():
        if path.is_symlink():
            return "a link to a folder"
        return "a tool's own records" if path.name in _TOOLS_FOLDERS else None
    if not path.is_file():
        return "not a regular file"
    is_weights = _match_weights_name(path) or path.suffix in OTHER_FORMATS
    return "another format or variant of the weights" if is_top and is_weights else None
