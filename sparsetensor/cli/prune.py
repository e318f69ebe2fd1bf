"""`sparsetensor prune`: pruning a dense language model into a packed folder.

This module defines the options. The work is in `pruning_run.py`, which imports transformers.
"""

import argparse
from pathlib import Path

from ..base.arguments import check_count
from ..pruning.blockwise.entry import PruneOptions
from ..pruning.blockwise.one_block import METHODS
from . import language_options
from .destination import Destination

_DTYPES = ("auto", "bfloat16", "float16", "float32")
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, language_options.count
    add("model", help="a causal language model: its name on the Hugging Face hub, or its folder")
    add("folder", type=Path, help="the folder for the packed model. An interrupted run continues in it")
    add(
        "--sparsity",
        type=language_options.sparsity,
        required=True,
        help="the fraction to prune, such as 0.5 or 50%%, or 2:4",
    )
    language_options.add_text_arguments(parser)
    add("--rows", type=count, default=32, help="how many token sequences to calibrate on (default: 32)")
    add("--seed", type=int, default=0, help="the seed for the text that the model generates (default: 0)")
    add(
        "--eval-rows",
        type=count,
        default=16,
        help="the maximum number of rows for each text in the report (default: 16)",
    )
    add(
        "--method",
        choices=list(METHODS),
        default="admm",
        help="the pruning method (default: admm, the most accurate)",
    )
    add("--tune", type=int, default=2, metavar="EPOCHS", help="epochs of tuning for each block (default: 2)")
    add(
        "--budget",
        choices=["uniform", "owl"],
        default="uniform",
        help="how sparsity is divided among the blocks: owl prunes less in blocks with many outliers "
        "(default: uniform)",
    )
    add(
        "--include",
        action="append",
        metavar="NAME",
        help="layers to prune, instead of the default selection; repeatable",
    )
    add(
        "--exclude",
        action="append",
        metavar="NAME",
        help="layers to keep dense, such as 'layers.0'; repeatable",
    )
    add(
        "--dtype",
        type=lambda word: _SHORT_DTYPES.get(word, word),
        choices=_DTYPES,
        default="auto",
        help="the dtype to load and save the model in (default: the checkpoint's)",
    )
    add(
        "--offload",
        action="store_true",
        help="keep the model on the CPU, and move one block at a time to --device",
    )
    language_options.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    job = PruneOptions(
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
