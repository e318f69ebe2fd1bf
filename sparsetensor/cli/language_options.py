"""What the commands on language models share: some options, and their need of transformers."""

import argparse
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..base import text
from . import numbers

count = numbers.count(10**7, k=1024)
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
        help="the column of a data set that holds the text, if that is not clear; repeatable",
    )
    add("--context", type=count, help="tokens in a row (default: 512, or the most that the model takes)")
    add(
        "--device",
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="where to work (default: cuda if there is one, and else cpu)",
    )


@contextmanager
def using_transformers() -> Iterator[None]:
    """Raise unless a recent transformers is installed. In the block, a warning is printed as one line."""
    if importlib.util.find_spec("transformers") is None:
        raise ValueError("this command needs Hugging Face's transformers: pip install transformers")
    try:
        from ..integrations.huggingface import generate_calibration  # noqa: F401
    except ImportError as error:
        raise ValueError(str(error)) from None
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: note(f"warning: {message}")
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise ValueError(f"the device is out of memory: {str(error).splitlines()[0]}") from None


def note(message: str) -> None:
    print(text.printable(message), file=sys.stderr)
