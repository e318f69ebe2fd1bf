"""Code that makes no channel runs and exits as it would without the library."""

import os
import textwrap

import pytest

from tests.processes import launch, run_python


def test_importing_the_library_registers_no_exit_handler_and_the_first_channel_does():
    source = """
        import atexit, os, signal, sys, threading
        import numpy, torch

        def process_state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return handlers, sys.excepthook, threading.enumerate(), dict(os.environ)

        registered, register = [], atexit.register
        atexit.register = lambda function, *args: registered.append(function) or register(function, *args)
        before = process_state()

        import sparsetensor as st

        assert registered == [], registered
        assert process_state() == before and "mpi4py" not in sys.modules
        for _ in range(2):
            st.pipeline.Channel().close()
        print([function.__name__ for function in registered].count("_end_mpi_job"))
    """
    assert run_python(source).split() == ["1"]


def test_under_mpiexec_a_script_without_a_channel_keeps_its_exit_status():
    """The variables are those that MPICH's mpiexec sets. With a channel, the rank must die by a signal."""
    source = """
        import subprocess, sys

        for statement in ("pass", "st.pipeline.Channel(timeout=0)"):
            script = f"import sparsetensor as st; {statement}; raise KeyError"
            print(subprocess.run([sys.executable, "-c", script]).returncode)
    """
    assert run_python(source, PMI_FD="99", PMI_SIZE="2").split() == ["1", "-15"]


@pytest.mark.skipif("OPENMPI_MPIEXEC" in os.environ, reason="Open MPI itself ends a job at any failure")
def test_an_independent_job_under_mpiexec_outlives_one_that_raises(tmp_path):
    source = f"""
        import contextlib, os, time
        from pathlib import Path
        import sparsetensor

        os.chdir({str(tmp_path)!r})
        rank = os.environ["PMI_RANK"]
        log = open(f"log{{rank}}", "w")
        log.write("begun")
        if rank == "0":
            Path("draft").write_text(str(os.getpid()))
            os.rename("draft", "failed")
            raise KeyError
        with contextlib.suppress(ProcessLookupError):
            while True:
                time.sleep(0.05)
                if Path("failed").exists():
                    os.kill(int(Path("failed").read_text()), 0)  # Signal 0 only asks whether it lives.
        time.sleep(0.5)
        log.write(" and done")
    """
    done = launch("mpi", 2, "-c", textwrap.dedent(source), timeout=120)
    assert done.returncode == 1 and "KeyError" in done.stderr
    assert [(tmp_path / f"log{rank}").read_text() for rank in (0, 1)] == ["begun", "begun and done"]
