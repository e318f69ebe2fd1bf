"""Recording when each rank did what, in the Trace Event format that Perfetto reads."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ..files.atomic import replacing
from .grid import Grid

# A point in time: a CUDA event, or on other devices a reading of `time.perf_counter`.
_Timestamp = torch.cuda.Event | float


class _Span(NamedTuple):
    """One piece of work, with its start and end in seconds since the epoch."""

    name: str
    microbatch: int | None
    start: float
    end: float


class Timeline:
    """Records this rank's spans of work.

    On CUDA the times come from events. Spans from different machines line up only as well as the machines'
    clocks do.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._origin = self._now()
        if isinstance(self._origin, torch.cuda.Event):
            self._origin.synchronize()
        self._origin_seconds = time.time()
        self._recorded: list[tuple[str, int | None, _Timestamp, _Timestamp]] = []

    def _now(self) -> _Timestamp:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _seconds(self, mark: _Timestamp) -> float:
        """Convert a timestamp to seconds since the epoch. On CUDA this waits for the event."""
        match self._origin, mark:
            case torch.cuda.Event() as origin, torch.cuda.Event() as event:
                event.synchronize()
                return self._origin_seconds + origin.elapsed_time(event) / 1e3
            case float(origin_reading), float(reading):
                return self._origin_seconds + (reading - origin_reading)
        raise TypeError("the timestamp is from another timeline's clock")

    @contextmanager
    def span(self, name: str, microbatch: int | None) -> Iterator[None]:
        """Record the start and end of the `with` body under this name."""
        start = self._now()
        yield
        self._recorded.append((name, microbatch, start, self._now()))

    def write(self, grid: Grid, path: str | os.PathLike[str]) -> None:
        """Have rank 0 write all ranks' spans to one file. This is a collective."""
        own = [(name, number, *map(self._seconds, marks)) for name, number, *marks in self._recorded]
        by_rank = [list(map(_Span._make, spans)) for spans in grid.all_gather(own)]
        with grid.agreement():
            if grid.rank == 0:
                with replacing(path) as draft:
                    draft.write_text(json.dumps({"traceEvents": list(_events(by_rank, grid))}))


def _events(by_rank: list[list[_Span]], grid: Grid) -> Iterator[dict[str, object]]:
    """Yield the trace's events, with a process for each replica and a thread for each of its stages."""
    origin = min((span.start for spans in by_rank for span in spans), default=0)
    for rank, spans in enumerate(by_rank):
        replica, stage, _ = grid.place_of(rank)
        row = {"pid": len(by_rank) + 1 + replica, "tid": rank + 1}
        yield {"ph": "M", "name": "process_name", **row, "args": {"name": f"replica {replica}"}}
        yield {"ph": "M", "name": "thread_name", **row, "args": {"name": f"stage {stage} (rank {rank})"}}
        for name, microbatch, start, end in spans:
            first, last = (round((seconds - origin) * 1e6) for seconds in (start, end))
            details = {} if microbatch is None else {"microbatch": microbatch}
            yield {"ph": "X", "name": name, **row, "ts": first, "dur": last - first, "args": details}
