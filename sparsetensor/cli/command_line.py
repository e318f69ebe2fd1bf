"""The `sparsetensor` command: inspect, pack and unpack checkpoints, one tensor at a time, and plan a run."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from ..base import text
from ..checkpoint.repacking import as_packed, write_dense, write_packed
from ..files import folders, packed, sources
from ..files.atomic import replacing
from ..model.summary import Row, Summary
from . import plan as planner

_SOURCES = "a .safetensors, .pt, .pth, .bin or .ckpt file, or a Hugging Face model folder"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "plan":
            planner.run(options)
        elif options.command == "inspect":
            _inspect(options.source)
        else:
            _convert(options.source, options.target, options.force, options.command == "pack")
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError) as error:
        print(f"sparsetensor {options.command}: {text.printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "sparsetensor", description="Inspect, pack and unpack pruned checkpoints, and plan a pipeline."
    )
    parser.add_argument("--version", action="version", version=f"sparsetensor {version('sparsetensor')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in (
        ("inspect", "show each tensor's density, and its bytes in a packed and in a dense file"),
        ("pack", "convert a dense pruned checkpoint to a packed one, for sparsetensor.load"),
        ("unpack", "convert a packed checkpoint to ordinary dense safetensors"),
    ):
        command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        command.add_argument("source", type=Path, help=_SOURCES)
        if name != "inspect":
            command.add_argument(
                "target", type=Path, help="a .safetensors file or, from a folder, a new folder"
            )
            command.add_argument("--force", action="store_true", help="replace an existing file")
    purpose = "find the fewest pipeline stages that fit, and predict a step, dense beside sparse"
    planner.add_arguments(commands.add_parser("plan", help=purpose, description=f"{purpose.capitalize()}."))
    return parser


def _inspect(source: Path) -> None:
    with sources.opened(source) as contents:
        entries = as_packed(contents, check_all=True).entries
    rows = [
        Row(
            name,
            e.spec.shape,
            e.spec.numel,
            e.spec.numel if e.nnz is None else e.nnz,
            packed.stored_bytes(e),
            e.spec.nbytes,
        )
        for name, e in sorted(entries.items(), key=lambda item: _in_layer_order(item[0]))
    ]
    print(Summary.of(rows, "weights in a file"))
    for name, first in contents.ties.items():
        print(f"{text.printable(name)} is tied to {text.printable(first)}")


def _in_layer_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _convert(source: Path, target: Path, force: bool, to_packed: bool) -> None:
    to_folder = target.suffix.lower() != ".safetensors"
    with sources.opened(source) as contents:
        if to_folder and not source.is_dir():
            raise ValueError(f"the result is a safetensors file, so {str(target)!r} must end in .safetensors")
        if to_folder and target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise FileExistsError(f"{str(target)!r} exists and is no empty folder: name a new one")
        if not to_folder and target.exists() and not force:
            raise FileExistsError(f"{str(target)!r} exists: pass --force to replace it")
        write = partial(write_packed if to_packed else write_dense, contents)
        if to_folder:
            with replacing(target) as draft:
                draft.mkdir()
                write(draft / (folders.PACKED_WEIGHTS if to_packed else folders.DENSE_WEIGHTS))
                for path in folders.companions(source):
                    shutil.copyfile(path, draft / path.name)
        else:
            write(target)
    print(f"wrote {text.printable(str(target))}: {text.size(_weight_bytes(target))} of weights")


def _weight_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (folders.weight_files(path) if path.is_dir() else [path]))
