"""`sparsetensor pack` and `unpack`, and the source arguments that they share with `inspect`."""

import argparse
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..base import text
from ..checkpoint.repacking import write_dense, write_packed
from ..files import configs, folders, sources
from ..files.atomic import updating
from ..files.contents import Contents
from ..files.sources import Source
from . import numbers

# Maps each command to the function that writes its weights file, and to that file's name in a target folder.
_WRITERS = {"pack": (write_packed, folders.PACKED_WEIGHTS), "unpack": (write_dense, folders.DENSE_WEIGHTS)}


def add_source(parser: argparse.ArgumentParser) -> None:
    kinds = "a safetensors, torch.save or pickle file, or a Hugging Face model folder"
    parser.add_argument("source", type=Path, help=kinds)
    parser.add_argument("--key", help="the state dict to read if the file holds several, such as ema")
    parser.add_argument("--variant", help="the variant to read if the folder holds several, such as fp16")
    parser.add_argument(
        "--size-limit",
        type=numbers.size,
        metavar="SIZE",
        help="the largest size that the source may unpack to, such as 80GB (default: 10,000 times its size)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "target", type=Path, help="a .safetensors file, or a new folder if the source is a folder"
    )
    parser.add_argument("--force", action="store_true", help="replace an existing file")


def source_of(options: argparse.Namespace) -> Source:
    return Source(options.source, options.key, options.variant, options.size_limit)


@contextmanager
def opened(source: Source) -> Iterator[Contents]:
    """Open the source, and say so on stderr if only one key of the checkpoint is read."""
    with sources.opened(source) as checkpoint:
        if checkpoint.key:
            print(f"reading only {checkpoint.key!r} of the checkpoint", file=sys.stderr)
        yield checkpoint.contents


def run(options: argparse.Namespace) -> None:
    """Convert a checkpoint, then print the size of the result and the files that were left out.

    The target is a .safetensors file, or else a new folder, which also gets the source's other files.
    """
    source, target = source_of(options), options.target
    write, weights_name = _WRITERS[options.command]
    to_folder, from_folder = target.suffix.lower() != ".safetensors", source.path.is_dir()
    with opened(source) as contents:
        if to_folder and not from_folder:
            raise ValueError(f"the result is a safetensors file, so {str(target)!r} must end in .safetensors")
        if to_folder and target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise FileExistsError(f"{str(target)!r} exists and is not an empty folder: name a new one")
        if not to_folder and target.exists() and not options.force:
            raise FileExistsError(f"{str(target)!r} exists: pass --force to replace it")
        # List the other files before writing anything, since the target may be inside the source folder.
        listed = folders.other_paths(source.path, source.weights()) if from_folder else ()
        others = {
            path.relative_to(source.path): reason
            for path, reason in listed
            if not (path.exists() and target.exists() and path.samefile(target))
        }
        if to_folder:
            with updating(target, outdated=lambda _: (), last=configs.CONFIG) as draft:
                write(contents, draft / weights_name)
                _copy([name for name, reason in others.items() if reason is None], source.path, draft)
                configs.remove_sparse_settings(draft)
        else:
            write(contents, target)
            others = {name: "the target is one file" for name in others if len(name.parts) == 1}
    for name, reason in others.items():
        if reason is not None:
            print(f"left out {str(name)!r}: {reason}", file=sys.stderr)
    written = target / weights_name if to_folder else target
    print(f"wrote {text.printable(str(target))}: {text.size(written.stat().st_size)} of weights")


def _copy(names: list[Path], source: Path, target: Path) -> None:
    for name in names:
        if (source / name).is_dir():
            (target / name).mkdir()
        else:
            shutil.copyfile(source / name, target / name)
