"""The output folder of `sparsetensor prune` or `distill`, which also keeps an unfinished run."""

import argparse
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..base import text
from ..base.formats import check_version
from ..files import configs, folders
from ..files.atomic import replacing
from ..pruning.blockwise.journal import Journal

_VERSION = 1


class Destination:
    """A folder for a pruned model. The folder itself is never replaced, since it may be a mount point.

    Args:
        folder: the output folder.
        kind: "pruning" or "distillation".

    Attributes:
        work: the folder's subfolder, with the run's settings, its rows of text and its progress.
        journal: the blocks that have been pruned.
        own_text: the file with the text that a distillation has generated.
        draft: the folder in which the model is written and verified, before `accept_draft` makes it the
            result.
    """

    def __init__(self, folder: Path, kind: str = "pruning") -> None:
        self.folder, self._kind = folder, kind
        self.work = folder / f"unfinished-{kind}"
        self.own_text = self.work / "own-text.safetensors"
        self.draft = self.work / "draft"
        self._result = self.work / "result"
        self._settings = self.work / "run.json"
        self.journal = Journal(self.work)

    @property
    def has_result(self) -> bool:
        """Whether the model is finished, and only has to be moved into place."""
        return self._result.is_dir()

    def check(self, names: Iterable[Path] = ()) -> None:
        """Raise if the folder cannot be made, holds a model, or has a file with one of these names."""
        name = str(self.folder)
        if not self.folder.exists():
            if not self.folder.absolute().parent.is_dir():
                raise FileNotFoundError(f"cannot write {name!r}: its folder does not exist")
        elif not self.folder.is_dir():
            raise NotADirectoryError(f"cannot write the folder {name!r}: a file has that name")
        elif not self.has_result:
            if folders.model_files(self.folder) or (self.folder / configs.CONFIG).exists():
                raise FileExistsError(f"{name!r} holds a model already: name a new folder")
            if taken := [str(file) for file in names if (self.folder / file).exists()]:
                raise FileExistsError(f"{name!r} holds {text.some_names(taken)} already: name a new folder")

    def check_same_run(self, settings: Mapping[str, object]) -> None:
        """Raise if the folder holds the work of a run with other settings."""
        if not self._has_work():
            return
        advice = (
            f"Repeat the original command to continue that run, or delete {str(self.work)!r} to start again"
        )
        try:
            stored = json.loads(self._settings.read_bytes())
            check_version(stored, _VERSION, f"{self._kind} run")
        except ValueError as error:
            raise ValueError(
                f"cannot continue in {str(self.folder)!r}: {error}. Or delete {str(self.work)!r}"
            ) from None
        current = json.loads(json.dumps(settings))  # As they would be stored: tuples become lists.
        if changed := [key for key, value in current.items() if stored.get(key) != value]:
            differences = ", and ".join(f"{key} was {_readable(stored.get(key))}" for key in changed)
            raise ValueError(f"{str(self.folder)!r} holds an unfinished run in which {differences}. {advice}")

    def begin(self, settings: Mapping[str, object], nbytes: int) -> None:
        """Start or continue a run that will write `nbytes` in total. Raise if the disk lacks the space."""
        for leftover in (self.draft, *self.work.glob(".*.partial")):  # Left by a killed run.
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink(missing_ok=True)
        nbytes -= sum(path.stat().st_size for path in self.work.glob("*"))
        disk = shutil.disk_usage(self.folder if self.folder.exists() else self.folder.absolute().parent)
        if disk.total and disk.free < nbytes:  # Some mounts report no size at all.
            raise OSError(
                f"the packed model and its unfinished work need {text.size(nbytes)}, and the disk has "
                f"{text.size(disk.free)} free"
            )
        if not self._has_work():
            shutil.rmtree(self.work, ignore_errors=True)  # No block is finished, so little is lost.
            self.work.mkdir(parents=True)
            with replacing(self._settings) as draft:
                draft.write_text(json.dumps({"version": _VERSION, **settings}, indent=2), encoding="utf-8")

    def _has_work(self) -> bool:
        return self._settings.exists() and (
            self.has_result or len(self.journal) > 0 or self.own_text.exists()
        )

    def accept_draft(self) -> None:
        """Make the verified draft the result, which later runs keep."""
        self.draft.rename(self._result)

    def finish(self) -> None:
        """Move the result into the folder, and delete the work folder. It can be retried after a failure."""
        names = [path.relative_to(self._result) for path in self._result.rglob("*") if path.is_file()]
        if taken := [str(name) for name in names if (self.folder / name).exists()]:
            raise FileExistsError(
                f"the model is finished in {str(self._result)!r}, but {str(self.folder)!r} now holds "
                f"{text.some_names(taken)}. Move that away, and run the same command again"
            )
        # The config is moved last, because the folder cannot be loaded without it.
        for name in sorted(names, key=lambda name: name == Path(configs.CONFIG)):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._result / name).rename(self.folder / name)
        shutil.rmtree(self.work)


def _readable(setting: object) -> str:
    """Format a stored setting for an error message."""
    match setting:
        case None | []:
            return "not given"
        case [str(source), None]:  # Each --text is stored as its name and, for a file, its size.
            return repr(source)
        case [str(source), int(size)]:
            return f"{source!r} ({size:,} bytes)"
        case list():
            return " and ".join(map(_readable, setting))
    return repr(setting)


def run_settings(
    options: argparse.Namespace, names: Iterable[str], context: int, digest: str
) -> dict[str, object]:
    """Return what a continued run must repeat: the named options, the rows' length, the text and the model.

    A `--text` source is identified by its name, and by its size if it is a file.
    """
    texts = [
        [source, Path(source).stat().st_size if Path(source).is_file() else None] for source in options.text
    ]
    named = {f"--{name.replace('_', '-')}": getattr(options, name) for name in names}
    return named | {"--context": context, "--text": texts, "the model's digest": digest}
