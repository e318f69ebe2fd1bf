"""Runs the tests that start MPI ranks under an Open MPI of this machine, in place of the mpich wheel.

`make test-openmpi` calls it. OPENMPI names the folder of an installation that is not on the PATH.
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
            "make test-openmpi OPENMPI=/opt/openmpi"
        )
    programs, libraries = _folder(ompi_info, "bindir"), _folder(ompi_info, "libdir")
    library = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"
    environment = {
        # On Debian, the plain name may belong to another MPI.
        "OPENMPI_MPIEXEC": shutil.which("mpiexec.openmpi", path=programs) or str(programs / "mpiexec"),
        "MPI4PY_LIBMPI": os.pathsep.join([str(libraries / library), library]),
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.open_mpi", *arguments]
    return subprocess.call(command, env=os.environ | environment)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
