"""How far loading its stage from a folder raises each rank's peak memory."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import logging

import sparsetensor as st
from sparsetensor.integrations.huggingface import pipeline

from ..memory import peak_bytes_so_far
from ..round_trip.loading import SOURCES, write_folders
from ..table import Row, Table
from ..two_ranks import on_two_ranks

# SmolLM2's shapes have one large tied table, and Llama-150M's only blocks.
SHAPES: dict[str, dict[str, int]] = {
    "SmolLM2's shapes": {
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    "Llama-150M at four times its depth": {"num_hidden_layers": 24},
}


def _on_rank(folder: Path, tiny: Path, rank: int) -> tuple[float, float]:
    """Return the rise of the peak and the stage's own bytes, in MB."""
    logging.disable_progress_bar()
    pipeline(tiny).close()  # This loads the libraries and kernels.
    before = peak_bytes_so_far()
    pipe = pipeline(folder)
    return (peak_bytes_so_far() - before) / 1e6, st.summary(pipe).packed_bytes / 1e6


def measure() -> Table:
    torch.manual_seed(0)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        tiny, folder = Path(scratch, "tiny"), Path(scratch, "model")
        write_folders(tiny, num_hidden_layers=2, hidden_size=96, intermediate_size=96)
        for name, shape in SHAPES.items():
            largest = max(row.dense_bytes for row in write_folders(folder, **shape).rows) / 1e6
            for kind, source in SOURCES.items():
                by_rank = on_two_ranks(partial(_on_rank, folder / kind, tiny / kind))
                rows += [
                    {
                        "Two stages, at 50% in bfloat16": f"{name}, from {source}: rank {rank}",
                        "Peak memory increase (MB)": rise,
                        "Its stage and two dense tensors (MB)": own + 2 * largest,
                    }
                    for rank, (rise, own) in enumerate(by_rank)
                ]
    return Table("peaks", "Loading a stage", rows)
