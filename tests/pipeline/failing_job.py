"""A script whose second rank fails in the way that its argument names."""

import os
import signal
import sys
import time

import torch.nn.functional as F

import sparsetensor as st
from tests.pipeline.models import perceptron, rows

fault = sys.argv[1]
unlucky = "1" in map(os.environ.get, ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "RANK"))


def fail_in(place):
    if unlucky and place == fault:
        print(f"failing at {time.time()}", flush=True)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "exit":
            sys.exit()
        if fault == "stall":
            time.sleep(600)
        raise ArithmeticError(f"planted in {place}")


if fault == "setup":  # No channel exists yet, so it takes `python -m mpi4py` and an early start of MPI.
    from mpi4py import MPI  # noqa: F401

fail_in("setup")
model = perceptron()
model[-1].register_forward_hook(lambda *_: fail_in("forward") or fail_in("kill") or fail_in("stall"))
model[-1].weight.register_hook(lambda _: fail_in("backward"))
timeout = {"stall": 3, "arguments": -1 if unlucky else 600}.get(fault, 600)
pipe = st.pipeline.Pipeline(model, F.mse_loss, timeout=timeout)
for _ in range(2):
    pipe.step(*(tensor.zero_() for tensor in rows(8)))
    fail_in("data")
    fail_in("exit")
