"""Running test code in real processes: several ranks on loopback, or one fresh interpreter."""

import ctypes
import datetime
import gc
import multiprocessing
import os
import pickle
import re
import signal
import socket
import stat
import struct
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

import sparsetensor as st
from tests import untrained

ROOT = Path(__file__).parent.parent
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
MPIEXEC = [str(Path(sys.executable).with_name("mpiexec")), "-hosts", "127.0.0.1"]
_SLOW_IMPORTS = [
    *("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "numba", "pytest"),
    *("hypothesis", "transformers.modeling_utils", "transformers.modeling_layers", "peft"),
]
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": _INTERFACE,
    "NCCL_SOCKET_IFNAME": _INTERFACE,
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": _INTERFACE,
}
if "OPENMPI_MPIEXEC" in os.environ:  # tests/open_mpi.py sets it.
    MPIEXEC = [os.environ["OPENMPI_MPIEXEC"], "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    LOOPBACK |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": _INTERFACE}


def launch(transport, world, *arguments, timeout=600):
    """Run a script under the transport's own launcher, and return the finished process."""
    launcher = [*TORCHRUN, f"--nproc-per-node={world}"]
    if transport == "mpi":
        launcher = [*MPIEXEC, "-n", str(world), sys.executable]
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT)}
    options = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    with subprocess.Popen([*launcher, *arguments], env=environment, cwd=ROOT, **options) as job:
        try:
            output = job.communicate(timeout=timeout)
        except BaseException:
            job.send_signal(signal.SIGTERM)  # The launcher then ends its ranks.
            with suppress(subprocess.TimeoutExpired):
                job.wait(timeout=60)
            job.kill()  # One that hangs would otherwise be waited for without end.
            raise
    return subprocess.CompletedProcess(job.args, job.returncode, *output)


def run_over(transport, function, *args, world=2, timeout=600, select_gpu=True):
    """Call `function(rank, *args)` on each rank, started by `run_ranks` or, for "mpi", by mpiexec.

    `select_gpu` is for `run_ranks`. Pipelines go without it, since no real launcher selects a GPU.
    """
    if transport == "torch":
        return run_ranks(function, *args, world=world, select_gpu=select_gpu)
    with tempfile.NamedTemporaryFile() as call:
        call.write(pickle.dumps((function, args)))
        call.flush()
        done = launch("mpi", world, "-m", "tests.processes", call.name, timeout=timeout)
    if done.returncode != 0:
        raise ChildProcessError(done.stdout + done.stderr)


def run_ranks(function, *args, world=2, select_gpu=True):
    """Call `function(rank, *args)` on each rank. An exception on any of them fails the test.

    With `select_gpu`, each rank first selects its own GPU, as a script for DDP must.
    """
    # Ranks fork from a server that has imported the libraries once and never started a thread.
    multiprocessing.set_forkserver_preload([*_SLOW_IMPORTS, "sparsetensor"])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank_main, (world, folder, select_gpu, function, args), nprocs=world, start_method="forkserver"
        )


def _prepare_rank():
    warnings.simplefilter("error", st.SparsityWarning)
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if untrained.ENVIRONMENT_VARIABLE in os.environ:
        untrained.undo_packed_steps()


def _mpi_rank_main(call):
    from mpi4py import MPI

    _prepare_rank()
    function, args = pickle.loads(Path(call).read_bytes())
    try:
        function(MPI.COMM_WORLD.rank, *args)
    except BaseException:
        traceback.print_exc()
        time.sleep(1)  # The other ranks may know more.
        MPI.COMM_WORLD.Abort(1)


def start_rank(rank, world, folder, select_gpu=True):
    """Make this process a rank of the group that meets in `folder`."""
    _prepare_rank()
    nccl = torch.cuda.device_count() >= world
    if nccl and select_gpu:
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=120)
    store = Path(folder, "store").as_uri()
    dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", store, timeout, world, rank)


def _rank_main(rank, world, folder, select_gpu, function, args):
    start_rank(rank, world, folder, select_gpu)
    function(rank, *args)
    dist.barrier()
    dist.destroy_process_group()


def tcp_bytes_received():
    """Return the bytes that this process's TCP sockets have received, as Linux has counted them."""
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            if not stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode):
                continue
            with socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
        except OSError:
            continue
        total += struct.unpack_from("Q", info, 128)[0]  # tcpi_bytes_received
    return total


def run_python(source, **environment):
    """Run source in a fresh interpreter, and return what it printed. A value of None unsets a variable."""
    environment = {key: value for key, value in {**os.environ, **environment}.items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


if __name__ == "__main__":
    _mpi_rank_main(sys.argv[1])


def peak_increase(function):
    """Return how many bytes the call adds to this process's resident memory at most. This needs Linux."""

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 2**14)  # M_MMAP_THRESHOLD: a freed tensor then leaves the process at once.
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = peak()
    function()
    return peak() - before
