"""The dense model's folder, which `sparsetensor prune` copies with the pruned weights in it."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedModel

from ...files import configs, folders, packed, sources
from ...files.container import Spec
from ...files.contents import Contents, Entry
from . import conversions
from .language_models import LanguageModel
from .writing import stored_entries, write_stored

# A hub repository often holds the same weights in several formats, and only one format is downloaded.
_COPIES = [*(f"*{suffix}*" for suffix in folders.OTHER_FORMATS), "*consolidated*"]
_PICKLED = "pytorch_model*"


class SourceFolder:
    """The files of a dense model. The constructor downloads them if needed, and checks their headers.

    Args:
        dense: the model.
        destination: the folder that is being written, which may be inside the dense model's folder.

    Attributes:
        path: the dense model's folder.
        copied: the other files that are copied to the result, relative to `path`.
        left_out: maps each file that is not copied to the reason.
    """

    def __init__(self, dense: LanguageModel, destination: Path) -> None:
        self.path = Path(dense.name) if Path(dense.name).is_dir() else _downloaded(dense)
        dense.refuse_adapter(self.path)
        self._weights = folders.weights_in(self.path)
        with self._opened():
            pass
        inside = destination.resolve()
        others = {
            path.relative_to(self.path): reason
            for path, reason in folders.other_paths(self.path, self._weights)
            if not path.resolve().is_relative_to(inside) or self.path.resolve().is_relative_to(inside)
        }
        self.left_out = {name: reason for name, reason in others.items() if reason is not None}
        self.copied = [
            name
            for name, reason in others.items()
            if reason is None and (self.path / name).is_file() and name != Path(configs.CONFIG)
        ]

    def digest(self) -> str:
        """Return a digest of the weights and the config."""
        digest = hashlib.sha256()
        for path in (*self._weights.files, self.path / configs.CONFIG):
            with open(path, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def bytes_to_write(
        self, model: PreTrainedModel, pruned: Mapping[str, torch.Tensor], density: float
    ) -> tuple[int, int]:
        """Return the size of the whole result, and of its pruned weights, once the model has this density."""
        specs = [Spec(weight.dtype, tuple(weight.shape)) for weight in pruned.values()]
        kept = sum(
            packed.stored_bytes(Entry(spec, round(density * spec.numel), torch.Tensor)) for spec in specs
        )
        with self._opened() as source:
            dense = sum(entry.spec.nbytes for entry in _entries_to_write(model, source).values())
        files = sum((self.path / name).stat().st_size for name in self.copied)
        return dense - sum(spec.nbytes for spec in specs) + kept + files, kept

    def write(self, model: PreTrainedModel, folder: Path) -> None:
        """Write the pruned model to a new folder, and copy the source folder's other files there."""
        with self._opened() as source:
            write_stored(model, folder, _entries_to_write(model, source))
        for name in self.copied:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path / name, folder / name)

    @contextmanager
    def _opened(self) -> Iterator[Contents]:
        with sources.opened(sources.Source(self.path), weights=self._weights) as checkpoint:
            yield checkpoint.contents


def _entries_to_write(model: PreTrainedModel, source: Contents) -> dict[str, Entry]:
    """Return the model's tensors under their stored names, plus the source's tensors that were not loaded.

    For example, transformers does not load the layers for multi-token prediction, which only some servers
    use.
    """
    stored = source.by_every_name()
    entries = stored_entries(model, model.state_dict(keep_vars=True))
    load_map = conversions.map_to_model(model, source, conversions.transforms_of(model) or [])
    loaded = load_map.groups.keys() - set(model._keys_to_ignore_on_save or ())
    extra = {name: entry for name, entry in stored.items() if load_map.names[name] not in loaded}
    # A checkpoint may store a few small tensors in a wider dtype. Loading rounded them, so copy the
    # originals, unless training has changed them.
    wider = {
        name: stored[name]
        for name, entry in entries.items()
        if name in stored
        and len(entry.spec.shape) < 2
        and stored[name].spec.dtype.itemsize > entry.spec.dtype.itemsize
        and torch.equal(stored[name].read().to(entry.spec.dtype), entry.read().cpu())
    }
    return extra | entries | wider


def _downloaded(dense: LanguageModel) -> Path:
    with dense.loading():
        folder = Path(snapshot_download(dense.name, ignore_patterns=[*_COPIES, _PICKLED]))
        with suppress(ValueError):
            folders.weights_in(folder)
            return folder
        return Path(snapshot_download(dense.name, ignore_patterns=_COPIES))
