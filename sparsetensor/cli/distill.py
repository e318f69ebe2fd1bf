"""`sparsetensor distill`: training a pruned language model toward the dense one.

This module defines the options. The work is in `distillation_run.py`, which imports transformers.
"""

import argparse
import os
from fractions import Fraction
from pathlib import Path

from ..base.arguments import check_count
from ..pruning.blockwise.entry import usable_device
from . import language_options, numbers
from .destination import Destination

_MINUTES: numbers.Units = {"s": Fraction(1, 60), "m": 1, "min": 1, "h": 60}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, language_options.count
    add("model", metavar="folder", help="the pruned model's folder. With --sparsity, it may be a dense model")
    add("new_folder", type=Path, help="the folder for the result. An interrupted run continues in it")
    add(
        "--teacher",
        required=True,
        metavar="MODEL",
        help="the dense model: its name on the hub, or its folder",
    )
    length = parser.add_mutually_exclusive_group(required=True).add_argument
    length(
        "--minutes",
        type=numbers.amount(_MINUTES, "min", plausible=(0, 10**5)),
        help="how long to generate text and to train, such as 60 or 8h. The report comes on top",
    )
    length("--tokens", type=numbers.count(10**13), help="how many tokens to train on, such as 20M")
    add(
        "--sparsity",
        type=language_options.sparsity,
        help="prune further during the run, such as to 0.7 or 2:4",
    )
    language_options.add_text_arguments(parser)
    add(
        "--batch-size",
        type=count,
        metavar="ROWS",
        help="the rows in a step, over all ranks (default: for each rank, 1 on a CPU and 8 on a GPU)",
    )
    add("--lr", type=float, help="AdamW's peak learning rate (default: measured for each weight)")
    add(
        "--seed", type=int, default=0, help="the seed for the generated text and the rows' order (default: 0)"
    )
    language_options.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    check_count(options.seed, "--seed", least=0)
    if options.lr is not None and not 0 < options.lr < 1:
        raise ValueError(f"--lr must be above 0 and below 1, not {options.lr}")
    if not (options.own_text or options.text):
        raise ValueError("--own-text 0 leaves nothing to train on: give a --text")
    if options.device == "cuda" and "LOCAL_RANK" in os.environ:
        options.device = f"cuda:{os.environ['LOCAL_RANK']}"
    usable_device(options.device)
    destination = Destination(options.new_folder, "distillation")
    destination.check()
    with language_options.using_transformers():
        from .distillation_run import DistillationRun

        DistillationRun(options, destination).run()
