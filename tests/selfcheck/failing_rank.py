"""Runs `sparsetensor check` as a rank. On rank 1 alone, the hook raises while the other rank waits for it."""

import sys

import torch.distributed as dist

from sparsetensor.cli import main
from sparsetensor.selfcheck import ranks, training


def train(*arguments, real=training.train):
    if dist.get_rank() == 1:
        raise RuntimeError("a planted error")
    real(*arguments)


if __name__ == "__main__":
    training.train, ranks.CASE_SECONDS = train, 5
    sys.exit(main(["check", "--backend", "torch", "--only", "hook", "channel"]))
