"""Ending the whole MPI job when this rank's script ends with an exception."""

import atexit
import os
import signal
import sys
import time
from functools import cache


def uncaught_exception() -> BaseException | None:
    """Return the exception that has ended the script, if one has. Call it at exit."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


@cache
def register_exit_handler() -> None:
    """Make an uncaught exception on this rank end the other ranks of an MPI job too.

    Creating a channel calls this function, so a process without a channel exits as it would without the
    library.
    """
    atexit.register(_end_mpi_job)


def _end_mpi_job() -> None:
    """End all ranks after an uncaught exception.

    Otherwise the other ranks would wait for this rank in MPI_Init, or this rank would wait for them in
    MPI_Finalize.
    """
    if uncaught_exception() is None:
        return
    if f"{__package__}.mpi_transport" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(1)
        time.sleep(1)  # The abort kills the other ranks, so give them time to print their own errors.
    elif "PMI_FD" in os.environ and os.environ.get("PMI_SIZE", "1") != "1":
        # If a rank has not initialised MPI, MPICH's mpiexec notices its death only if a signal caused it.
        sys.stdout.flush()
        sys.stderr.flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
