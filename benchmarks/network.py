"""A loopback link whose rate is limited, in a network namespace of its own. Both directions share the rate.

It needs Linux with `unshare` and iproute2, and either root or unprivileged user namespaces.
"""

import os
import shutil
import subprocess
import sys
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.processes import tcp_bytes_received

from .timing import Timed

# Each link's rate in Gbit/s, by the heading of its column.
LINKS = {"1 Gbit/s": 1.0, "10 Gbit/s": 10.0, "Unlimited": None}
# This environment variable holds the namespace that the benchmark was started in.
_OUTSIDE = "SPARSETENSOR_BENCH_NAMESPACE"
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"


def _run(command: str, *, check: bool = True) -> None:
    subprocess.run(
        command.split(), check=check, env={"PATH": _PATH}, stderr=None if check else subprocess.DEVNULL
    )


def _in_own_namespace() -> bool:
    here = os.readlink("/proc/self/ns/net")
    return os.environ.get(_OUTSIDE, here) != here


def enter_namespace(module: str) -> None:
    """Run the module again, with the same arguments, in a new namespace. Only there does this return."""
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool, path=_PATH)]:
        sys.exit(f"this needs {' and '.join(missing)}, from util-linux and iproute2")
    if not _in_own_namespace():
        command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", module, *sys.argv[1:]]
        # Without the last, MPICH would bypass the link through shared memory.
        added = {
            _OUTSIDE: os.readlink("/proc/self/ns/net"),
            "CUDA_VISIBLE_DEVICES": "",
            "MPIR_CVAR_NOLOCAL": "1",
        }
        sys.exit(subprocess.run(command, env=os.environ | added).returncode)
    _run("ip link set lo up mtu 9000")


def limit(gigabits: float | None) -> None:
    """Set the link's rate, or lift the limit with None. Every rank must call this."""
    if not _in_own_namespace():
        raise RuntimeError("the limit must never land on the machine's own loopback")
    dist.barrier()
    if dist.get_rank() == 0:
        _run("tc qdisc del dev lo root", check=False)
        if gigabits is not None:
            _run(f"tc qdisc add dev lo root tbf rate {round(gigabits * 1000)}mbit burst 256kb latency 100ms")
    dist.barrier()


class Measurement(NamedTuple):
    """The seconds until all ranks had finished a call, and the bytes that they received during it."""

    seconds: float
    received_bytes: int


def measure_call(function: Timed) -> Measurement:
    """Call the function once, and measure it. Every rank must call this."""
    before = tcp_bytes_received()
    dist.barrier()
    started = time.perf_counter()
    function()
    dist.barrier()
    seconds, received = time.perf_counter() - started, torch.tensor(tcp_bytes_received() - before)
    dist.all_reduce(received)
    return Measurement(seconds, int(received))
