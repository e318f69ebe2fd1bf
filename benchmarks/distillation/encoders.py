"""An image classifier and an embedding model: dense, after `st.prune`, and after `st.distill` as well.

The pruned and the distilled models stay in `--out`, so an interrupted benchmark continues where it stopped.
"""

import argparse
import copy
import random
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import sparsetensor as st

from ..datasets import FASHION_MNIST, fashion_mnist, king_james_bible
from ..dense_baseline import use_fastest_products
from ..masks.classifier import (
    CALIBRATION_IMAGES,
    TEST_IMAGES,
    TRAINING_IMAGES,
    fitted_classifier,
    logits_of,
    pixels_of,
)
from ..run import Run, command_line
from ..table import Row, Table, formatted, ratio
from ..timing import compare
from ..wikitext import add_text_arguments, read_texts

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
IMAGES, IMAGES_PER_STEP = 12_000, 16
SPANS, SPANS_PER_STEP = 48_000, 32
TEST_SENTENCES, NEIGHBOURS = 2000, 10


class Subject(NamedTuple):
    """A dense model, the batches that prune and distill it, and its scores on held-out data."""

    name: str
    dense: nn.Module
    sparsity: float
    calibration: list[object]
    batches: DataLoader[object] | list[object]
    scores: Callable[[nn.Module], Row]


def dinov2(args: argparse.Namespace) -> Subject:
    training, test = fashion_mnist(args.data, "train"), fashion_mnist(args.data, "t10k")

    def scores(model: nn.Module) -> Row:
        right = logits_of(model, test.images[:TEST_IMAGES]).argmax(1) == test.labels[:TEST_IMAGES]
        return {"Accuracy": formatted("{:.1%}", right.float().mean().item())}

    def batch(images: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"pixel_values": pixels_of(torch.stack(images))}

    loader = DataLoader(training.images[TRAINING_IMAGES:][:IMAGES], IMAGES_PER_STEP, collate_fn=batch)
    calibration = [pixels_of(training.images[-CALIBRATION_IMAGES:])]
    return Subject("DINOv2-small", fitted_classifier(training), 0.9, calibration, loader, scores)


def minilm(args: argparse.Namespace) -> Subject:
    (training, test), generator = read_texts(args), random.Random(0)
    tokenizer, dense = (
        AutoTokenizer.from_pretrained(MINILM),
        AutoModel.from_pretrained(MINILM, add_pooling_layer=False),
    )
    encode = partial(tokenizer, padding=True, return_tensors="pt")
    # The text has only some thousands of sentences, so the student sees runs of words that start anywhere.
    words, batches = training.split(), []
    for _ in range(SPANS // SPANS_PER_STEP):
        length = generator.randint(6, 30)
        starts = generator.sample(range(len(words) - length), SPANS_PER_STEP)
        batches.append(encode([" ".join(words[start : start + length]) for start in starts]))
    texts = {
        "WikiText": re.split(r"(?<= \.) |\n", test),
        "the Bible": king_james_bible().numpy().tobytes().decode().splitlines(),
    }
    sentences = {
        kind: sorted(
            generator.sample(sorted({one for one in text if 40 < len(one) < 200}), TEST_SENTENCES), key=len
        )
        for kind, text in texts.items()
    }

    @torch.no_grad()
    def neighbours(model: nn.Module, kind: str) -> torch.Tensor:
        inputs = (encode(sentences[kind][first : first + 50]) for first in range(0, TEST_SENTENCES, 50))
        sums = [(model(**one).last_hidden_state * one["attention_mask"][..., None]).sum(1) for one in inputs]
        embeddings = F.normalize(torch.cat(sums))
        return (embeddings @ embeddings.T).fill_diagonal_(-2).topk(NEIGHBOURS).indices

    expected = {kind: neighbours(dense, kind) for kind in sentences}

    def scores(model: nn.Module) -> Row:
        shared = {
            kind: neighbours(model, kind)[..., None] == right[:, None] for kind, right in expected.items()
        }
        return {
            f"Neighbours kept, {kind}": formatted("{:.1%}", one.any(2).float().mean().item())
            for kind, one in shared.items()
        }

    return Subject("all-MiniLM-L6-v2", dense, 0.8, batches[:32], batches, scores)


SUBJECTS = {"dinov2": dinov2, "minilm": minilm}


def measure(key: str, args: argparse.Namespace) -> Table:
    name, dense, sparsity, calibration, batches, scores = SUBJECTS[key](args)
    pruned_path, distilled_path = (
        args.out / f"{key}-{stage}.safetensors" for stage in ("pruned", "distilled")
    )
    if not pruned_path.exists():
        st.save(st.prune(copy.deepcopy(dense), sparsity, calibration), pruned_path)
    if not distilled_path.exists():
        student, teacher = st.load(copy.deepcopy(dense), pruned_path), copy.deepcopy(dense).bfloat16()
        st.save(st.distill(student, teacher, batches), distilled_path)
    pruned, distilled = (st.load(copy.deepcopy(dense), path) for path in (pruned_path, distilled_path))
    models = {"dense": dense, f"`st.prune`, {sparsity:.0%}": pruned, "and then `st.distill`": distilled}
    sizes = {label: st.summary(model).packed_bytes for label, model in models.items()}
    batch = next(iter(batches))
    with torch.no_grad():
        times = compare(
            {label: partial(use_fastest_products(m.eval()), **batch) for label, m in models.items()}
        )
    rows: list[Row] = [
        {
            name: label,
            **scores(model),
            "MB": sizes[label] / 1e6,
            "Speed": ratio(times["dense"].over(times[label])),
        }
        for label, model in models.items()
    ]
    return Table("scores", name, rows)


def main() -> None:
    parser = command_line("benchmarks.distillation.encoders", __doc__)
    add_text_arguments(parser)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=list(SUBJECTS), help="the models")
    args = parser.parse_args()
    run = Run("distillation_encoders", parser, args)
    for key in args.only:
        run.add(f"distillation.{key}", [measure(key, args)], only=key)


if __name__ == "__main__":
    main()
