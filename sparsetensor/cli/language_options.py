"""What `sparsetensor prune`, `distill` and `eval` share: common options, and the check for transformers."""

import argparse
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..base import text
from ..pruning.sparsities import parse_sparsity
from . import numbers

count = numbers.count(10**7, k=1024)
INSTALL_ADVICE = 'install sparsetensor with the extra huggingface, as in pip install ".[huggingface]"'
TEXT_FORMS = (
    "a text file, a folder, JSONL, CSV or Parquet, compressed or not, or a saved or named Hugging Face data "
    "set; repeatable"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--column",
        action="append",
        default=[],
        metavar="NAME",
        help="the column of a data set that holds the text, if it is not detected automatically; repeatable",
    )
    add(
        "--context", type=count, help="tokens per row (default: 512, or the model's maximum if that is lower)"
    )
    add(
        "--device",
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="the device to run on (default: cuda if it is available, otherwise cpu)",
    )


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that choose the text for `prune` and `distill`, and for their final report."""
    add = parser.add_argument
    add(
        "--text",
        action="append",
        default=[],
        metavar="DATA",
        help=f"text similar to what the model will be used on: {TEXT_FORMS}",
    )
    add(
        "--own-text",
        type=numbers.fraction,
        default=0.75,
        metavar="SHARE",
        help="with --text, the share of the rows that the dense model generates; may be 0 (default: 0.75)",
    )
    add(
        "--eval-text",
        action="append",
        default=[],
        metavar="DATA",
        help="text for the final report, in the same formats as --text (default: unused rows of --text)",
    )


def sparsity(word: str) -> float | str:
    if ":" not in word:
        return numbers.fraction(word)
    try:
        return str(parse_sparsity(word))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


@contextmanager
def using_transformers() -> Iterator[None]:
    """Raise ValueError unless a recent transformers is installed.

    Inside the block, each warning is printed as one line, and running out of device memory raises ValueError.
    """
    if importlib.util.find_spec("transformers") is None:
        raise ValueError(f"this command needs Hugging Face's transformers: {INSTALL_ADVICE}")
    try:
        from ..integrations.huggingface import generate_calibration  # noqa: F401
    except ImportError as error:
        raise ValueError(str(error)) from None
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print_status(f"warning: {message}")
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise ValueError(f"the device is out of memory: {str(error).splitlines()[0]}") from None


def print_status(message: str) -> None:
    print(text.printable(message), file=sys.stderr)
