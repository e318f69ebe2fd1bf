"""Runs the whole check: each rank's own cases, the cases between ranks, and the timings.

If a kernel fails, the "torch" backend is checked too, so that the report can recommend it as a fallback.
"""

import multiprocessing
from collections.abc import Collection, Iterable
from concurrent.futures import ProcessPoolExecutor

import torch
from tqdm import tqdm

from ..backends.selection import BackendName
from . import kernels, products, timings, training
from . import ranks as between_ranks
from .cases import Case, Result, Status, attempt, dtype_name
from .ranks import Ranks
from .report import Fallback, RankReport, Report
from .target import Target, choose_device, device_name, targeting, versions


def own_cases() -> list[Case]:
    """Return the cases that need no other rank. A kernel's case comes before the cases that depend on it."""
    return [*kernels.cases(), *products.cases(), *training.cases()]


def _attempt_all(cases: Iterable[Case], target: Target, *, show_progress: bool) -> list[Result]:
    """Run the cases. On a terminal, a progress bar names the running case, which helps to locate a crash."""
    results = []
    pairs = [(case, dtype) for case in cases for dtype in case.dtypes]
    with tqdm(pairs, unit="case", leave=False, disable=None if show_progress else True) as progress:
        for case, dtype in progress:
            progress.set_description(f"{case.name}, {dtype_name(dtype)}")
            results.append(attempt(case, target, dtype))
    return results


def _passes(device: torch.device, backend: BackendName) -> bool:
    with targeting(device, backend) as target:
        return not any(result.failed for result in _attempt_all(own_cases(), target, show_progress=False))


def check_fallback(device: torch.device) -> Fallback:
    """Check the "torch" backend in a new process.

    After a kernel's illegal memory access, the current process can no longer use its GPU.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        outcome = pool.submit(_passes, device, BackendName.TORCH)
        return Fallback(BackendName.TORCH, passed=outcome.exception() is None and outcome.result())


def _attempt_together(cases: Iterable[Case], target: Target, ranks: Ranks, *, failed: bool) -> list[Result]:
    """Run each case on all ranks at once. Once a rank has failed, skip the rest, which would wait for it."""
    results: list[Result] = []
    for case in cases:
        for dtype in case.dtypes:
            if any(ranks.gather(failed or any(result.failed for result in results))):
                reason = "an earlier case has failed"
                results.append(Result(case.name, case.variant, dtype_name(dtype), Status.SKIPPED, reason))
            else:
                results.append(attempt(case, target, dtype))
    return results


def check(ranks: Ranks, *, device: str | None, backend: BackendName | None, only: Collection[str]) -> Report:
    """Check this rank's device, and return the report of all ranks. This is a collective.

    Args:
        ranks: this process's rank, and how it reaches the other ranks.
        device, backend: what to check. The defaults are the accelerator and its default backend.
        only: the names of the cases to run, and "timings" to run the timings. If empty, everything runs.

    Raises:
        ValueError: if there is no such device or case, or the backend cannot be loaded for the device.
    """
    own, shared = own_cases(), list(between_ranks.cases(ranks))
    names = [*dict.fromkeys(case.name for case in (*own, *shared)), "timings"]
    if unknown := [name for name in only if name not in names]:
        hint = "" if shared else ". Under torchrun or mpiexec, it also takes hook and channel"
        raise ValueError(f"--only takes {', '.join(names)}, but not {unknown[0]!r}{hint}")
    wanted = only or names
    with targeting(choose_device(device, backend, ranks.local_rank), backend) as target:
        name = device_name(target.device)
        results = _attempt_all((c for c in own if c.name in wanted), target, show_progress=ranks.rank == 0)
        failed = any(result.failed for result in results)
        results += _attempt_together((c for c in shared if c.name in wanted), target, ranks, failed=failed)
        is_timed = ranks.rank == 0 and "timings" in wanted and not failed
        measured = list(timings.measure(target)) if is_timed else []
    own_report = RankReport(
        device=str(target.device),
        device_name=name,
        backend=target.backend,
        interpreted=target.interpreted,
        note=target.note,
        versions=versions(),
        results=results,
        fallback=check_fallback(target.device)
        if failed and target.backend is not BackendName.TORCH
        else None,
    )
    return Report(ranks.gather(own_report), measured)
