"""The folder of a dense model, and writing all of it again with the pruned weights in it."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedModel

from ...checkpoint.saving import storable_state
from ...files import configs, folders, packed, sources
from ...files.container import Spec
from ...files.contents import Contents, Entry
from . import conversions
from .language_models import LanguageModel
from .writing import write_stored

# A repository often holds its weights several times over, and only one form is downloaded.
_COPIES = [*(f"*{suffix}*" for suffix in folders.OTHER_FORMATS), "*consolidated*"]
_PICKLED = "pytorch_model*"


class SourceFolder:
    """The files of a dense model. Making one downloads them if need be, and checks the weights' headers.

    Args:
        dense: the model.
        destination: the folder that is being written, which may lie inside this one.

    Attributes:
        path: the folder.
        copied: its other files, which go along with the weights, relative to it.
        left_out: the reason for each file that does not.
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
            dense = sum(entry.spec.nbytes for entry in _to_store(model, source).values())
        files = sum((self.path / name).stat().st_size for name in self.copied)
        return dense - sum(spec.nbytes for spec in specs) + kept + files, kept

    def write(self, model: PreTrainedModel, folder: Path) -> None:
        """Write the pruned model to a new folder, with all else that this one holds."""
        with self._opened() as source:
            write_stored(model, folder, _to_store(model, source))
        for name in self.copied:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path / name, folder / name)

    @contextmanager
    def _opened(self) -> Iterator[Contents]:
        with sources.opened(sources.Source(self.path), weights=self._weights) as checkpoint:
            yield checkpoint.contents


def _to_store(model: PreTrainedModel, source: Contents) -> dict[str, Entry]:
    """Return the model's tensors under their names on disk, and those of the source that it has not loaded.

    Such are the layers for multi-token prediction, which only some servers use.
    """
    transforms, stored = conversions.transforms_of(model), source.by_every_name()
    entries = conversions.stored_contents(model, storable_state(model), transforms).entries
    arrivals = conversions.arrivals(model, source, transforms or [])
    loaded = arrivals.by_name.keys() - set(model._keys_to_ignore_on_save or ())
    extra = {name: entry for name, entry in stored.items() if arrivals.names[name] not in loaded}
    # A checkpoint may keep a few small tensors wider than the rest, which loading has rounded.
    wider = {
        name: stored[name]
        for name, entry in entries.items()
        if name in stored
        and len(entry.spec.shape) < 2
        and stored[name].spec.dtype.itemsize > entry.spec.dtype.itemsize
    }
    return extra | entries | wider


def _downloaded(dense: LanguageModel) -> Path:
    with dense.loading():
        folder = Path(snapshot_download(dense.name, ignore_patterns=[*_COPIES, _PICKLED]))
        with suppress(ValueError):
            folders.weights_in(folder)
            return folder
        return Path(snapshot_download(dense.name, ignore_patterns=_COPIES))
