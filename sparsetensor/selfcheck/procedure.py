"""The whole check, in order: each rank's own cases, those between ranks, the timings, and any fallback."""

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
    """Return the cases that need no other rank. A kernel comes before those that use it."""
    return [*kernels.cases(), *products.cases(), *training.cases()]


def _attempt_all(cases: Iterable[Case], target: Target, *, show_progress: bool) -> list[Result]:
    """Run the cases. On a terminal, a bar names the one that is running, which tells where a crash was."""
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
    """Check the "torch" backend in a new process. After a kernel's bad access, this one's GPU is unusable."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        outcome = pool.submit(_passes, device, BackendName.TORCH)
        return Fallback(BackendName.TORCH, passed=outcome.exception() is None and outcome.result())


def _attempt_together(cases: Iterable[Case], target: Target, ranks: Ranks, *, failed: bool) -> list[Result]:
    """Run each case on all ranks at once, until any rank has failed. The others would only wait for it."""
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
        ranks: this process's place.
        device, backend: what to check, if not the accelerator and the backend that it gets by default.
        only: the names of the cases to run, with "timings" for those. If it is empty, everything runs.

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
        versions=versions(target.backend),
        results=results,
        fallback=check_fallback(target.device)
        if failed and target.backend is not BackendName.TORCH
        else None,
    )
    return Report(ranks.gather(own_report), measured)
