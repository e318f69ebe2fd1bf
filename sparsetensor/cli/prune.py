"""`sparsetensor prune`: from a dense language model to a packed folder."""

import argparse
from pathlib import Path

from ..base.arguments import check_count
from ..pruning.blockwise.entry import Job
from ..pruning.blockwise.one_block import METHODS
from ..pruning.sparsities import parse_sparsity
from . import language_options, numbers
from .destination import Destination

_DTYPES = ("auto", "bfloat16", "float16", "float32")
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, language_options.count
    add("model", help="a causal language model: its name on the Hugging Face hub, or its folder")
    add("folder", type=Path, help="the folder for the packed model. An interrupted run continues in it")
    add(
        "--sparsity", type=_sparsity, required=True, help="the fraction to prune, such as 0.5 or 50%%, or 2:4"
    )
    add(
        "--text",
        action="append",
        default=[],
        metavar="DATA",
        help=f"text like that which the model will meet: {language_options.TEXT_FORMS}",
    )
    add(
        "--own-text",
        type=numbers.fraction(),
        default=0.75,
        metavar="SHARE",
        help="the share of the rows that the model writes itself, beside --text, or 0 (default: 0.75)",
    )
    add("--rows", type=count, default=32, help="how many rows to calibrate on (default: 32)")
    add("--seed", type=int, default=0, help="the seed of the model's own text (default: 0)")
    add(
        "--eval-text",
        action="append",
        default=[],
        metavar="DATA",
        help="text for the final report, in the forms of --text (default: unused rows of --text)",
    )
    add("--eval-rows", type=count, default=16, help="the most rows of each such text (default: 16)")
    add("--method", choices=list(METHODS), default="admm", help="default: admm, the most accurate")
    add("--tune", type=int, default=2, metavar="EPOCHS", help="epochs of tuning for each block (default: 2)")
    add(
        "--budget", choices=["uniform", "owl"], default="uniform", help="owl prunes blocks with outliers less"
    )
    add(
        "--include",
        action="append",
        metavar="NAME",
        help="layers to prune, in place of the default; repeatable",
    )
    add(
        "--exclude",
        action="append",
        metavar="NAME",
        help="layers to leave alone, such as 'layers.0'; repeatable",
    )
    add(
        "--dtype",
        type=lambda word: _SHORT_DTYPES.get(word, word),
        choices=_DTYPES,
        default="auto",
        help="default: that of the checkpoint",
    )
    add("--offload", action="store_true", help="keep the model on the host, and move one block at a time")
    language_options.add_arguments(parser)


def _sparsity(word: str) -> float | str:
    if ":" not in word:
        return numbers.fraction()(word)
    try:
        return str(parse_sparsity(word))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(options: argparse.Namespace) -> None:
    job = Job(
        options.sparsity,
        options.method,
        options.tune,
        options.budget,
        options.include,
        options.exclude,
        options.device,
    )
    check_count(options.seed, "--seed", least=0)
    destination = Destination(options.folder)
    destination.check()
    with language_options.using_transformers():
        from .pruning_run import PruningRun

        PruningRun(options, job, destination).run()
