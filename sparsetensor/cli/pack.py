"""`sparsetensor pack`: converting a dense pruned checkpoint to a packed one."""

import argparse

from ..checkpoint.repacking import write_packed
from ..files.folders import PACKED_WEIGHTS
from . import conversion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    conversion.add_source(parser)
    conversion.add_target(parser)


def run(options: argparse.Namespace) -> None:
    source = conversion.source_of(options)
    conversion.convert(source, options.target, write_packed, PACKED_WEIGHTS, force=options.force)
