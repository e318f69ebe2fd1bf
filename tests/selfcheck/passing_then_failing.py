"""Runs `sparsetensor check` twice as a rank. The second time, rank 1 raises while rank 0 waits for it."""

import sys

import torch.distributed as dist

from sparsetensor.cli import main
from sparsetensor.selfcheck import ranks, training


def train(*arguments, real=training.train):
    if dist.get_rank() == 1:
        raise RuntimeError("a planted error")
    real(*arguments)


if __name__ == "__main__":
    command = ["check", "--only", "hook", "channel"]
    assert main(command) == 0
    training.train, ranks.CASE_SECONDS = train, 5
    sys.exit(main(command))
