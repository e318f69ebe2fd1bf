"""The results of the check, formatted as JSON and as text."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..backends.selection import BackendName
from ..base import text
from .cases import DTYPES, Result, Status, dtype_name
from .timings import Timing

FORMAT_VERSION = 1
_MAX_FAILURES_PRINTED = 12


class Fallback(NamedTuple):
    """Another backend, which was checked after a failure, and whether it passed."""

    backend: BackendName
    passed: bool


class RankReport(NamedTuple):
    """The results of one rank. Without a launcher there is only one."""

    device: str
    device_name: str
    backend: BackendName
    interpreted: bool
    note: str
    versions: dict[str, str | None]
    results: list[Result]
    fallback: Fallback | None

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.failed]


class Report(NamedTuple):
    """The results of every rank, and the timings of rank 0."""

    ranks: list[RankReport]
    timings: list[Timing]

    @property
    def passed(self) -> bool:
        return not any(rank.failures for rank in self.ranks)

    def as_json(self) -> str:
        ranks = [
            rank._asdict()
            | {
                "results": [result._asdict() for result in rank.results],
                "fallback": rank.fallback and rank.fallback._asdict(),
            }
            for rank in self.ranks
        ]
        timings = [timing._asdict() for timing in self.timings]
        stored = {"version": FORMAT_VERSION, "passed": self.passed, "ranks": ranks, "timings": timings}
        return json.dumps(stored, indent=1)

    def __str__(self) -> str:
        results = [result for rank in self.ranks for result in rank.results]
        parts = [
            self._heading(),
            [_table(results)] if results else [],
            self._timings(),
            self._verdict(results),
        ]
        return "\n\n".join(filter(None, map("\n".join, parts)))

    def _labelled_ranks(self) -> Iterator[tuple[str, RankReport]]:
        for number, rank in enumerate(self.ranks):
            yield f"Rank {number}: " * (len(self.ranks) > 1), rank

    def _heading(self) -> Iterator[str]:
        yield from dict.fromkeys(
            ", ".join(f"{name} {version}" for name, version in rank.versions.items() if version)
            for rank in self.ranks
        )
        for label, rank in self._labelled_ranks():
            interpreted = ", interpreted" * rank.interpreted
            yield f"{label}{rank.device} ({rank.device_name}), backend '{rank.backend}'{interpreted}"
            if rank.note:
                yield label + rank.note

    def _timings(self) -> Iterator[str]:
        if self.timings:
            yield "Timings at 90% sparsity, which do not decide the outcome:"
        for name, work, baseline, seconds, baseline_seconds, verdict in self.timings:
            if seconds is None or baseline_seconds is None:
                yield f"  {name}: not timed. {verdict}"
            else:
                times = f"{1e3 * seconds:.3g} ms, {baseline} {1e3 * baseline_seconds:.3g} ms"
                yield f"  {name} ({work}): {times}: {verdict}"
        if self.timings and self.ranks[0].interpreted:
            yield "The kernels are interpreted, so these timings say nothing about a GPU."

    def _verdict(self, results: Sequence[Result]) -> Iterator[str]:
        skipped = (result for result in results if result.status is Status.SKIPPED)
        yield from dict.fromkeys(f"Skipped {result.name}: {result.detail}." for result in skipped)
        for label, rank in self._labelled_ranks():
            for name, variant, dtype, _, detail in rank.failures[:_MAX_FAILURES_PRINTED]:
                yield f"{label}{', '.join(filter(None, (name, variant, dtype)))}: {detail}"
            if (more := len(rank.failures) - _MAX_FAILURES_PRINTED) > 0:
                yield f"{label}{more} more have failed, which --json lists."
            if rank.fallback is not None:
                other = rank.fallback.backend
                yield label + (
                    f"The '{other}' backend passes here. Use it: with sparsetensor.backend('{other}'): ..."
                    if rank.fallback.passed
                    else f"The '{other}' backend fails here too, so there is none to fall back to."
                )
        failed = dict.fromkeys(result.name for result in results if result.failed)
        if failed:
            yield f"FAILED: {', '.join(failed)}."
        else:
            yield "Passed." if any(one.status is Status.OK for one in results) else "No number was checked."


def _cell(results: Sequence[Result]) -> str:
    """Sum up the results of one kernel in one dtype."""
    if any(result.failed for result in results):
        return "FAILED"
    if not results:
        return "-"
    return Status.OK if any(result.status is Status.OK for result in results) else Status.SKIPPED


def _table(results: Sequence[Result]) -> str:
    columns = {name: [one for one in results if one.dtype == name] for name in map(dtype_name, DTYPES)}
    body = [
        [name, *(_cell([one for one in column if one.name == name]) for column in columns.values())]
        for name in dict.fromkeys(result.name for result in results)
    ]
    counts = (
        f"{sum(one.status is Status.OK for one in column)} of {len(column)}" for column in columns.values()
    )
    return text.table(["", *columns], body, ["cases passed", *counts])
