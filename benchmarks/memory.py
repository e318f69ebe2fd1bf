"""Peak memory, each figure from a process of its own."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

from .timing import DEVICE
from .workloads import WORKLOADS, Step


def _peak_so_far() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # Its ru_maxrss would include the parent's peak.
        with open("/proc/self/status") as status:
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _measure(workload: str, peer: str, sparsity: float) -> dict[str, float]:
    torch.optim.AdamW([torch.zeros(1)])  # The first optimizer imports much of torch.
    start_up = _peak_so_far()
    step = Step(WORKLOADS[workload](), peer, sparsity, in_place=True)
    for _ in range(2):
        step()
    return {"peak, MB": _peak_so_far() / 1e6, "above start-up, MB": (_peak_so_far() - start_up) / 1e6}


def peak_megabytes(workload: str, peer: str, sparsity: float = 0.9) -> dict[str, float]:
    """Through two steps, with the dense model that they start from. On CUDA: what torch allocated. On the
    CPU: the whole process, where start-up is torch's own libraries and Numba counts against us."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, workload, peer, sparsity).result()
