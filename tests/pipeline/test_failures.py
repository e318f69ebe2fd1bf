"""Under the real launchers, one rank's failure ends the job, long before any timeout of 600 s."""

import os
import re

import pytest

from tests.processes import launch

CAUSES = {
    "setup": "ArithmeticError: planted in setup",
    "arguments": "ValueError: timeout must be a positive number",
    "forward": "rank 1 failed: ArithmeticError: planted in forward",
    "backward": "rank 1 failed: ArithmeticError: planted in backward",
    "data": "rank 1 failed: ArithmeticError: planted in data",
    "exit": "rank 1 has exited",
    "kill": "SIGKILL|Killed|signal 9",
    "stall": "TimeoutError: rank 0 waited 3 s for a message from rank 1",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "fault"),
    [*(("mpi", fault) for fault in CAUSES), *(("torch", fault) for fault in ("backward", "kill", "stall"))],
)
def test_the_job_ends_with_the_cause(transport, fault):
    if fault == "arguments" and "OPENMPI_MPIEXEC" in os.environ:
        pytest.skip("Open MPI 5.0's launcher at times hangs when a rank ends before MPI_Init")
    runner = ["-m", "mpi4py"] if fault == "setup" else []
    done = launch(transport, 2, *runner, "-m", "tests.pipeline.failing_job", fault, timeout=150)
    assert done.returncode != 0
    assert re.search(CAUSES[fault], done.stdout + done.stderr), done.stdout + done.stderr
