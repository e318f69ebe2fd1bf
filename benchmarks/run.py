"""Where a benchmark's results go: the `--out` folder of its command, and the plots in it."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure


def command(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("--out", type=_folder, default="benchmarks/results", help="default: %(default)s")
    return parser


def _folder(name: str) -> Path:
    """Made at once, so that no run measures for minutes and then cannot write."""
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot make the folder {name!r}: {error.strerror}") from None
    return Path(name)


def save(figure: Figure, path: Path, caption: str, dpi: int = 100) -> None:
    figure.supxlabel(caption, fontsize="small", color="gray")
    figure.savefig(path, dpi=dpi)
