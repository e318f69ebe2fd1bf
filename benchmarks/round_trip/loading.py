"""Llama-150M and a model of ten times its depth, at 50% in bfloat16: folder size, and the cost of loading."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, logging

import sparsetensor as st
from sparsetensor.integrations.huggingface import from_pretrained, save_pretrained
from sparsetensor.model.summary import Summary

from ..language_models import LLAMA_150M, llama
from ..memory import in_new_process, peak_bytes_so_far
from ..run import Run, command_line
from ..table import Row, Table, formatted, ratio
from ..timing import Timing

DEPTHS = {"150M": LLAMA_150M["num_hidden_layers"], "1.5B": 10 * LLAMA_150M["num_hidden_layers"]}
ROUNDS = 3
SOURCES = {"packed": "a packed folder", "dense": "a pruned dense folder"}


def write_folders(folder: Path, **shape: int) -> Summary:
    """Write the model's packed and dense folders, and return its summary."""
    model = llama(0.5, **shape)
    for layer in model.modules():
        vars(layer).pop("forward", None)
    sizes = st.summary(model)
    save_pretrained(model, folder / "packed")
    st.densify(model).save_pretrained(folder / "dense")
    return sizes


def _read_dense(folder: Path) -> torch.nn.Module:
    """transformers only maps the file, so each weight is then copied into memory."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


# The ways of loading, each with the folder that it reads.
WAYS: dict[str, tuple[Callable[[Path], object], str]] = {
    "copied": (_read_dense, "dense"),
    "unmapped": (partial(AutoModelForCausalLM.from_pretrained, disable_mmap=True), "dense"),
    **{kind: (from_pretrained, kind) for kind in SOURCES},
}


def _seconds_and_megabytes(way: str, folder: Path, tiny: Path) -> tuple[float, float]:
    """Return the time of a load and how far it raises the peak, in a process that has loaded nothing large.

    A second load would reuse the first one's pages, and so skip most of what reading into memory costs.
    """
    logging.disable_progress_bar()
    load, kind = WAYS[way]
    load(tiny / kind)  # This loads the libraries and kernels.
    before, started = peak_bytes_so_far(), time.perf_counter()
    _model = load(folder / kind)
    return time.perf_counter() - started, (peak_bytes_so_far() - before) / 1e6


def _rows(name: str, folder: Path, tiny: Path) -> list[Row]:
    sizes = write_folders(folder, num_hidden_layers=DEPTHS[name])
    pruned = sum(row.dense_bytes for row in sizes.rows if row.nnz < row.numel)
    stored = sum(file.stat().st_size for file in (folder / "packed").iterdir()) - (sizes.dense_bytes - pruned)
    limit = (sizes.packed_bytes + 2 * max(row.dense_bytes for row in sizes.rows)) / 1e6
    loads: dict[str, list[tuple[float, float]]] = {way: [] for way in WAYS}
    for _ in range(ROUNDS):
        for way in WAYS:
            loads[way].append(in_new_process(partial(_seconds_and_megabytes, way, folder, tiny)))
    timings = {way: Timing([seconds for seconds, _ in loads[way]]) for way in WAYS}
    dense = min(timings["copied"], timings["unmapped"], key=lambda timing: timing.median)
    return [
        {
            "Loading": f"{name}, from {source}",
            "Bytes of the pruned weights, over dense": formatted(
                "{:.3f}", stored / pruned if kind == "packed" else 1
            ),
            "Peak memory increase (MB)": max(megabytes for _, megabytes in loads[kind]),
            "The packed model and two dense tensors (MB)": limit,
            "Time": timings[kind],
            "Over reading it dense": ratio(timings[kind].over(dense)),
        }
        for kind, source in SOURCES.items()
    ]


def main() -> None:
    parser = command_line("benchmarks.round_trip.loading", __doc__)
    run, table = Run("round_trip_loading", parser, parser.parse_args()), Table("loading", "Loading a folder")
    logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as tiny:
        write_folders(Path(tiny), num_hidden_layers=1, hidden_size=96, intermediate_size=96)
        for name in DEPTHS:
            with tempfile.TemporaryDirectory() as folder:
                table.rows += _rows(name, Path(folder), Path(tiny))
    run.add("round_trip.loading", [table])


if __name__ == "__main__":
    main()
