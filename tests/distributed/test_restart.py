"""When a rank is killed its peers raise, and a restarted job ends as an unbroken one does."""

import os
import re
import signal
import subprocess

import pytest
import torch

from sparsetensor.distributed import PackedState, TopKState
from tests import architectures
from tests.distributed.test_ddp import wrapped
from tests.processes import ROOT, TORCHRUN, run_ranks
from tests.reference import twins


def _survivor(rank, kind, folder):
    model, make_inputs = architectures.build("linear", device="cpu")
    ddp, _ = wrapped(twins(model)[0], "buckets", kind())
    for _ in range(3):
        ddp(make_inputs()).sum().backward()
    loss = ddp(make_inputs()).sum()
    torch.distributed.barrier()
    if rank == 1:
        os._exit(0)  # With no goodbye. A status of 0 keeps the launcher from ending the other rank.
    with pytest.raises(RuntimeError, match=r"(?i)connection (closed|reset)|broken pipe"):
        loss.backward()
    (folder / "raised").touch()
    os._exit(0)


@pytest.mark.parametrize("kind", [PackedState, TopKState])
def test_a_peers_death_raises_in_backward(kind, tmp_path):
    run_ranks(_survivor, kind, tmp_path)
    assert (tmp_path / "raised").exists()


def launch(folder, options, restarts, kill):
    """Run the example, and return its exit status and output. With `kill`, rank 1 dies after step 20."""
    script = ROOT / "examples" / "train_resumable.py"
    command = [*TORCHRUN, f"--max-restarts={restarts}", script, folder, "--steps=40", *options]
    output = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        for line in job.stdout:
            output += line
            if kill and line.startswith("step 20"):
                os.kill(int(re.search(r"rank 1 is process (\d+)", output)[1]), signal.SIGKILL)
    return job.returncode, output


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_and_a_restart_equals_the_unbroken_run(tmp_path):
    """It uses top-k on a packed model, which has the most state to lose."""
    options = ["--top-k=0.05"]
    status, output = launch(tmp_path / "unbroken", options, restarts=0, kill=False)
    assert status == 0, output
    status, output = launch(tmp_path / "ended", options, restarts=0, kill=True)
    assert status != 0 and "SIGKILL" in output, output
    status, output = launch(tmp_path / "restarted", options, restarts=1, kill=True)
    assert status == 0 and "exitcode: -9" in output and re.search("starts at step [23]0", output), output
    assert (tmp_path / "restarted/model.safetensors").read_bytes() == (
        tmp_path / "unbroken/model.safetensors"
    ).read_bytes()
