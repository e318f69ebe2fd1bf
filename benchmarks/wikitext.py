"""What the benchmarks on pretrained language models share: their texts."""

import argparse
from pathlib import Path


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, required=True, help="text to learn from: WikiText-2's valid.txt")
    parser.add_argument("--eval-text", type=Path, required=True, help="test text: WikiText-2's test.txt")


def read_texts(args: argparse.Namespace) -> list[str]:
    return [path.read_text(encoding="utf-8-sig") for path in (args.text, args.eval_text)]
