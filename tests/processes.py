"""Running test code in real processes: several ranks on loopback, or one fresh interpreter."""

import datetime
import multiprocessing
import os
import socket
import stat
import struct
import subprocess
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).parent.parent
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


def run_ranks(function, *args, world=2):
    """Call `function(rank, *args)` on each rank. An exception on any of them fails the test."""
    # Ranks fork from a server that has imported torch once and never started a thread.
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "numba", "sparsetensor"])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank_main, (world, folder, function, args), nprocs=world, start_method="forkserver"
        )


def _rank_main(rank, world, folder, function, args):
    import sparsetensor as st

    warnings.simplefilter("error", st.SparsityWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    nccl = torch.cuda.device_count() >= world
    if nccl:
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=120)
    store = Path(folder, "store").as_uri()
    dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", store, timeout, world, rank)
    function(rank, *args)
    dist.barrier()
    dist.destroy_process_group()


def tcp_bytes_received():
    """What Linux has counted on this process's TCP sockets."""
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
