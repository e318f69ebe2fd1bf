"""`sparsetensor unpack`: converting a packed checkpoint to ordinary dense safetensors."""

import argparse

from ..checkpoint.repacking import write_dense
from ..files.folders import DENSE_WEIGHTS
from . import conversion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    conversion.add_source(parser)
    conversion.add_target(parser)


def run(options: argparse.Namespace) -> None:
    source = conversion.source_of(options)
    conversion.convert(source, options.target, write_dense, DENSE_WEIGHTS, force=options.force)
