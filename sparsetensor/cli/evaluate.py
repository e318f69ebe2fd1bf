"""`sparsetensor eval`: comparing a pruned language model with the dense model."""

import argparse
import dataclasses
import json
import textwrap
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

import torch

from ..base import text
from ..pruning.blockwise.entry import usable_device
from . import language_options

if TYPE_CHECKING:
    from ..integrations.huggingface.language_models import LanguageModel
    from ..integrations.huggingface.measuring import Reply, Report

JSON_VERSION = 1
_REQUESTS = (
    "Give me three tips for sleeping better.",
    "Write a Python function that reverses a string.",
    "What is the capital of France?",
    "Explain in simple words why the sky is blue.",
)
# A model without a chat template continues these openings instead.
_OPENINGS = (
    "The best way to sleep well is",
    "def reverse(text):",
    "The capital of France is",
    "The sky is blue because",
)
_COLUMN_WIDTH = 46


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", help="the pruned model's folder")
    add("--dense", required=True, metavar="MODEL", help="the dense model: its name on the hub, or its folder")
    add(
        "--text",
        action="append",
        default=[],
        metavar="DATA",
        help="text to measure on, which should not have been used for calibration: "
        f"{language_options.TEXT_FORMS}",
    )
    add(
        "--rows",
        type=language_options.count,
        default=8,
        help="the maximum number of token sequences to take from each --text, and from each kind of text "
        "that the dense model generates: conversations and documents (default: 8)",
    )
    add(
        "--prompt",
        action="append",
        help="a prompt for both models, instead of the four built-in prompts; repeatable",
    )
    add("--json", action="store_true", help="print the report as JSON")
    language_options.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    usable_device(options.device)
    if not all(prompt.strip() for prompt in options.prompt or ()):
        raise ValueError("a --prompt is empty")
    with language_options.using_transformers():
        from ..integrations.huggingface.calibration.user_text import TextReader
        from ..integrations.huggingface.language_models import LanguageModel

        dense = LanguageModel(options.dense)
        pruned = LanguageModel(options.folder, dense.tokenizer)
        context = dense.context(options.context)
        reader = TextReader(dense.tokenizer, context, options.column)
        texts = {source: reader.rows(source, options.rows) for source in options.text}
        prompts = options.prompt or default_prompts(dense)
        report = load_and_compare(
            dense, pruned, texts, prompts, generated_shape=(options.rows, context), device=options.device
        )
    print(_as_json(report) if options.json else as_text(report))


def default_prompts(model: "LanguageModel") -> Sequence[str]:
    return _REQUESTS if model.tokenizer.chat_template else _OPENINGS


def load_and_compare(
    dense: "LanguageModel",
    pruned: "LanguageModel",
    texts: Mapping[str, torch.Tensor],
    prompts: Sequence[str],
    *,
    generated_shape: tuple[int, int],
    device: str,
) -> "Report":
    """Load both models, and compare them on `texts` and on text that the dense model generates.

    `generated_shape` is the number of rows to generate for each kind of text, and the tokens in a row.
    """
    from ..integrations.huggingface.calibration.tokens import Rows
    from ..integrations.huggingface.measuring import compare, held_out_text

    if pruned.vocabulary_size != dense.vocabulary_size:
        raise ValueError(f"{pruned.name!r} was not pruned from {dense.name!r}: their vocabularies differ")
    pruned_model = pruned.load().to(device)
    dense_model = dense.load(dtype=pruned_model.dtype).to(device)
    rows = {name: Rows.all_scored(ids) for name, ids in texts.items()}
    rows |= held_out_text(dense_model, dense.tokenizer, *generated_shape)
    return compare(dense_model, pruned_model, dense.tokenizer, rows, prompts)


def as_text(report: "Report") -> str:
    header = ["", "tokens", "dense perplexity", "pruned", "ratio", "KL divergence", "top-1 agreement"]
    accuracies = [
        [
            text.printable(name),
            f"{accuracy.tokens:,}",
            f"{accuracy.dense_perplexity:,.2f}",
            f"{accuracy.pruned_perplexity:,.2f}",
            f"{accuracy.pruned_perplexity / accuracy.dense_perplexity:,.2f}",
            f"{accuracy.kl_divergence:.3f}",
            f"{accuracy.top1_agreement:.1%}",
        ]
        for name, accuracy in report.texts.items()
    ]
    costs = [
        [name, text.size(nbytes), f"{report.tokens_per_second[name]:.1f}"]
        for name, nbytes in report.weight_bytes.items()
    ]
    tables = text.table(header, accuracies), text.table(["", "weights", "tokens per second"], costs)
    return "\n\n".join([*tables, *map(_side_by_side, report.replies)])


def _side_by_side(reply: "Reply") -> str:
    def column(name: str, content: str) -> list[str]:
        words = " ".join(map(text.printable, content.split())) or "(an empty reply)"
        return textwrap.wrap(f"{name}: {words}", _COLUMN_WIDTH)

    lines = zip_longest(column("dense", reply.dense), column("pruned", reply.pruned), fillvalue="")
    rows = (f"  {left:{_COLUMN_WIDTH}} | {right}".rstrip() for left, right in lines)
    return "\n".join([f"> {text.printable(reply.prompt)}", *rows])


def _as_json(report: "Report") -> str:
    # JSON has no NaN or infinity, so they become null.
    fields = json.loads(json.dumps(dataclasses.asdict(report)), parse_constant=lambda _: None)
    return json.dumps({"version": JSON_VERSION, **fields}, indent=2)
