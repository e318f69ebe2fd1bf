"""Runs the tests that start MPI ranks under an Open MPI of this machine, in place of the mpich wheel.

`make check NAME=openmpi` calls it. OPENMPI names the folder of an installation that is not on the PATH.

The launcher of Open MPI 5 refuses to listen on loopback while there is any other interface. So the tests run
in a network namespace that has no other, which takes Linux, `unshare` and `ip`.
"""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path


def pytest_collection_modifyitems(items):
    """Keep the tests whose transport is MPI, or that name it. This file is also a pytest plugin."""

    def uses_mpi(item):
        transport = item.callspec.params.get("transport") if hasattr(item, "callspec") else None
        return transport == "mpi" if transport else '"mpi"' in inspect.getsource(item.function)

    items[:] = filter(uses_mpi, items)


def _folder(ompi_info, name):
    """Return one of Open MPI's folders, which `ompi_info` prints as path:NAME:FOLDER."""
    line = subprocess.check_output([ompi_info, "--parsable", "--path", name], text=True)
    return Path(line.strip().split(":", 2)[2])


def main(arguments):
    prefix = os.environ.get("OPENMPI")
    ompi_info = shutil.which("ompi_info", path=prefix and str(Path(prefix, "bin")))
    if ompi_info is None:
        sys.exit(
            f"There is no Open MPI {f'in {prefix}' if prefix else 'on the PATH'}: ompi_info is missing. "
            "Install one, as with `apt install openmpi-bin`, or name its folder: "
            "make check NAME=openmpi OPENMPI=/opt/openmpi"
        )
    programs, libraries = _folder(ompi_info, "bindir"), _folder(ompi_info, "libdir")
    ip = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")
    if not (ip and shutil.which("unshare")):
        sys.exit("To keep Open MPI on loopback takes unshare and ip, from Linux's util-linux and iproute2")
    environment = {
        # On Debian, the plain name may belong to another MPI.
        "OPENMPI_MPIEXEC": shutil.which("mpiexec.openmpi", path=programs) or str(programs / "mpiexec"),
        "MPI4PY_LIBMPI": f"{libraries}/libmpi.so.40:libmpi.so.40",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.open_mpi", *arguments]
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", '"$0" link set lo up && exec "$@"', ip]
    return subprocess.call([*isolated, *command], env=os.environ | environment)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
