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


def _measure(workload: str, peer: str, sparsity: float) -> float:
    start_up = _peak_so_far()
    step = Step(WORKLOADS[workload](), peer, sparsity, in_place=True)
    for _ in range(2):
        step()
    return (_peak_so_far() - start_up) / 1e6


def peak_megabytes(workload: str, peer: str, sparsity: float = 0.9) -> float:
    """Through two steps, with the dense model that they start from. On CUDA: what torch allocated. On the
    CPU: the growth of a process that has imported torch and transformers, so Numba counts against us."""
    models = ["transformers.models.gpt2.modeling_gpt2", "transformers.models.resnet.modeling_resnet"]
    multiprocessing.set_forkserver_preload(["torch._dynamo", "sparsetensor", *models])
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(_measure, workload, peer, sparsity).result()
