"""The source and target arguments of the commands on checkpoints, and the way from one to the other."""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path

from ..base import text
from ..files import folders, sources
from ..files.atomic import replacing
from ..files.contents import Contents


def add_source(parser: argparse.ArgumentParser) -> None:
    kinds = "a .safetensors, .pt, .pth, .bin or .ckpt file, or a Hugging Face model folder"
    parser.add_argument("source", type=Path, help=kinds)


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", type=Path, help="a .safetensors file or, from a folder, a new folder")
    parser.add_argument("--force", action="store_true", help="replace an existing file")


def convert(
    source: Path, target: Path, write: Callable[[Contents, Path], None], weights_name: str, *, force: bool
) -> None:
    """Write a checkpoint's tensors in another form, and print the result's size.

    Args:
        source: a checkpoint file or a model's folder.
        target: a .safetensors file, or else a new folder, which also gets the source's other files.
        write: writes the tensors to one file.
        weights_name: the name of that file in a target folder.
        force: whether an existing file may be replaced.
    """
    to_folder = target.suffix.lower() != ".safetensors"
    with sources.opened(source) as contents:
        if to_folder and not source.is_dir():
            raise ValueError(f"the result is a safetensors file, so {str(target)!r} must end in .safetensors")
        if to_folder and target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise FileExistsError(f"{str(target)!r} exists and is no empty folder: name a new one")
        if not to_folder and target.exists() and not force:
            raise FileExistsError(f"{str(target)!r} exists: pass --force to replace it")
        if to_folder:
            with replacing(target) as draft:
                draft.mkdir()
                write(contents, draft / weights_name)
                for path in folders.non_weight_files(source):
                    shutil.copyfile(path, draft / path.name)
        else:
            write(contents, target)
    print(f"wrote {text.printable(str(target))}: {text.size(_weight_bytes(target))} of weights")


def _weight_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (folders.weight_files(path) if path.is_dir() else [path]))
