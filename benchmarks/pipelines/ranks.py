"""What each rank runs. mpiexec starts them, and they join a gloo group too, so both transports take turns."""

import tempfile
from pathlib import Path

import torch.distributed as dist

from ..table import Table
from ..timing import take_half_the_cores
from . import messages, predictions, steps

SECTIONS = {"messages": messages.measure, "steps": steps.measure, "predictions": predictions.measure}


def measure(rank: int, sections: list[str], rounds: int) -> dict[str, list[Table]]:
    """Return the tables of each of the sections."""
    from mpi4py import MPI

    take_half_the_cores()
    with tempfile.TemporaryDirectory() as folder:
        store = MPI.COMM_WORLD.bcast(Path(folder, "store").as_uri())
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
        tables = {name: SECTIONS[name](rounds) for name in sections}
        dist.barrier()
        dist.destroy_process_group()
    return tables
