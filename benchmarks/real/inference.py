"""Batch inference with the encoders, and generation with the language models."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

from ..dense_baseline import use_fastest_products
from ..language_models import NEW_TOKENS, generate_call
from ..table import Row, Table
from ..timing import Timed, compare
from .models import MODELS, PRUNINGS, Published, dtype_name, packed, speed_ups

ROWS = 8


def inference_call(published: Published, model: nn.Module) -> Timed:
    """Return a call that runs the model on one batch, without gradients."""
    batch = published.batch(model.eval(), ROWS, labelled=False)
    return torch.no_grad()(lambda: model(**batch))


def _models(published: Published, dtype: torch.dtype, columns: list[str]) -> dict[str, nn.Module]:
    """Return the dense model in two forms, since choosing the fastest products costs time in each call."""
    stock = published.load(dtype)
    others = {"Fastest": copy.deepcopy(stock)} | {name: packed(stock, PRUNINGS[name]) for name in columns}
    return {"Stock": stock} | {name: use_fastest_products(model) for name, model in others.items()}


def _encoder_row(name: str, published: Published) -> Row:
    models = _models(published, torch.float32, ["50%", "80%", "90%", "90%, random mask"])
    timings = compare({name: inference_call(published, model) for name, model in models.items()}, rounds=5)
    dense = min(timings["Stock"], timings["Fastest"], key=lambda timing: timing.median)
    return {"Model": name, "Dense batch": dense, **speed_ups(dense, timings)}


def _generation_row(name: str, published: Published, dtype: torch.dtype) -> Row:
    models = _models(published, dtype, ["50%", "90%", "90%, embedding too"])
    timings = compare({name: generate_call(model) for name, model in models.items()}, rounds=5)
    dense = min(timings["Stock"], timings["Fastest"], key=lambda timing: timing.median)
    return {
        "Model": f"{name}, {dtype_name(dtype)}",
        "Dense, tokens per second": NEW_TOKENS / dense.median,
        **speed_ups(dense, timings),
    }


def measure_encoders() -> Iterator[Table]:
    rows = [_encoder_row(name, one) for name, one in MODELS.items() if one.task != "language"]
    yield Table("speeds", f"Float32 inference on a batch of {ROWS}: speed-up over dense", rows)


def measure_generation() -> Iterator[Table]:
    rows = [
        _generation_row(name, published, dtype)
        for name, published in MODELS.items()
        if published.task == "language"
        for dtype in (torch.bfloat16, torch.float32)
    ]
    yield Table("speeds", f"Generating {NEW_TOKENS} tokens at batch size 1: speed-up over dense", rows)
