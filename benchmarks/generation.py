"""Generating at batch 1 with Hugging Face's `generate`, on a GPT-2 of 124M random weights."""

import copy
from collections.abc import Iterator
from functools import partial

import torch

from .table import Table
from .timing import DEVICE, compare
from .workloads import prepared

TOKENS = 12


def run() -> Iterator[Table]:
    from transformers import GPT2Config, GPT2LMHeadModel

    dense = GPT2LMHeadModel(GPT2Config()).to(DEVICE).eval()
    models = {"dense": dense} | {
        f"ours, {s:.0%}": prepared(copy.deepcopy(dense), "ours", s) for s in (0.5, 0.8, 0.9)
    }
    prompt = torch.randint(1000, (1, 4), device=DEVICE)
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    options["attention_mask"] = torch.ones_like(prompt)
    timings = compare(
        {name: partial(model.generate, prompt, **options) for name, model in models.items()}, rounds=5
    )
    rows = [
        {
            "peer": name,
            f"{TOKENS} tokens": t,
            "tokens a second": TOKENS / t.median,
            "speed-up": timings["dense"].over(t),
        }
        for name, t in timings.items()
    ]
    yield Table("Generation at batch 1, GPT-2 124M", rows)
