"""Running a row on two real ranks. Starting them is slow, so most rows share one pair."""

import multiprocessing
import os
import tempfile
import traceback
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from tests.processes import run_ranks, start_rank
from tests.reference import assert_matches, sgd, step, twins

from .row import network

_SECONDS_UNTIL_HUNG = 240
_pools = []


def on_ranks(function, **options):
    """Return a row's check that calls `function(model, reference, row, **options)` on the shared ranks.

    Each call has a temporary folder, the same on both ranks, as its working directory.
    """
    return partial(_on_shared_ranks, partial(function, **options))


def on_own_ranks(function, **options):
    """Do as `on_ranks` does in new processes, for a library that reads a launcher's variables once."""
    return partial(_on_own_ranks, partial(function, **options))


def calling(function, *args):
    """Return a row's check that runs another test's `function(rank, *args)` on the shared ranks."""
    return on_ranks(_call_with_rank, other=function, args=args)


def _call_with_rank(model, reference, row, *, other, args):
    other(dist.get_rank(), *args)


def _on_shared_ranks(function, model, reference, row):
    if not _pools:
        multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "numba", "pytest", "sparsetensor"])
        store = tempfile.TemporaryDirectory()
        for rank in range(2):
            pool = multiprocessing.get_context("forkserver").Pool(1, start_rank, (rank, 2, store.name))
            _pools.append((pool, store))
    try:
        with tempfile.TemporaryDirectory() as folder:
            calls = [pool.apply_async(_report, (function, row, folder)) for pool, _ in _pools]
            for _ in range(_SECONDS_UNTIL_HUNG * 50):
                failures = [call.get() for call in calls if call.ready() and call.get()]
                assert not failures, failures[0]
                if not (waiting := [call for call in calls if not call.ready()]):
                    assert not any(call.get() for call in calls), [call.get() for call in calls]
                    return
                waiting[0].wait(0.02)
            raise TimeoutError("a rank hangs")
    except BaseException:
        stop()  # The ranks may be out of step.
        raise


def stop():
    """End the shared ranks, if they have been started."""
    for pool, _ in _pools:
        pool.terminate()
    while _pools:
        _pools.pop()[1].cleanup()


def _report(function, row, folder):
    """Return the traceback of a failure as text, since pytest's own exceptions cannot be pickled."""
    try:
        _run(function, row, folder)
    except BaseException:
        return f"rank {dist.get_rank()}: {traceback.format_exc(-6)}"


def _run(function, row, folder):
    os.chdir(folder)
    torch.manual_seed(0)
    function(*twins(network()), row)
    dist.barrier()
    os.chdir(Path(folder).parent)


def _on_own_ranks(function, model, reference, row):
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(_as_if_launched, function, row, folder)


def _as_if_launched(rank, function, row, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    _run(function, row, folder)


def batch(number, dtype=torch.float64):
    """Return this rank's inputs for the step of this number."""
    generator = torch.Generator().manual_seed(2 * number + dist.get_rank())
    return torch.randn(5, 16, dtype=torch.float64, generator=generator).to(dtype)


def train(model, optimizer, steps=4):
    for number in range(steps):
        step(model, optimizer, batch(number))


def assert_still_trains(model, reference):
    """Assert that a model that was refused is whole: alone, it trains as its reference does."""
    train(model, sgd(model.parameters()))
    train(reference.model, reference.optimizer(sgd))
    assert_matches(model, reference)
