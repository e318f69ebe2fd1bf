"""The last steps of `sparsetensor prune` and `distill`: checking the written model, and reporting on it."""

import gc
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ..base import text
from ..files import folders
from ..integrations.huggingface.language_models import LanguageModel
from ..integrations.huggingface.measuring import logits_of
from ..integrations.huggingface.source_folder import SourceFolder
from . import evaluate
from .destination import Destination
from .language_options import print_status

TRIAL_TOKENS = 16
# The report is kept short: rows of each kind of generated text, tokens per row, and prompts.
_REPORT_ROWS, _REPORT_CONTEXT, _REPORT_PROMPTS = 4, 256, 2
# The largest allowed difference between the saved and the pruned model's logits, relative to their norm.
_LOGITS_TOLERANCE = 0.01


def write_draft(
    model: PreTrainedModel, source: SourceFolder, draft: Path, row: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Write the model. Return the row's first tokens and the model's logits for them, for `check_draft`."""
    source.write(model, draft)
    return row[:TRIAL_TOKENS], logits_of(model, row[:TRIAL_TOKENS]).float()


def check_draft(loader: LanguageModel, draft: Path, tokens: torch.Tensor, expected: torch.Tensor) -> None:
    """Raise unless the written model computes what the pruned one did."""
    gc.collect()  # The pruned model must be freed before its copy is loaded.
    found = logits_of(loader.load(draft).to(expected.device), tokens).float()
    error = (found - expected).where(found != expected, 0)  # Both logits may be -inf.
    difference = error.norm() / expected.nan_to_num(neginf=0).norm()
    if not difference <= _LOGITS_TOLERANCE:
        raise ValueError(
            f"the model in {str(draft)!r} does not compute what the pruned model did: its logits "
            f"differ by {difference:.1%}. The finished work is kept"
        )


def finish_and_report(
    destination: Destination,
    source: SourceFolder,
    dense: LanguageModel,
    texts: Mapping[str, torch.Tensor],
    *,
    context: int,
    device: str,
) -> None:
    """Move the result into its folder, and print a short version of `eval`'s report."""
    folder = destination.folder
    destination.finish()
    for name, reason in source.left_out.items():
        print_status(f"left out {str(name)!r}: {reason}")
    size = text.size(sum(file.stat().st_size for file in folders.weights_in(folder).files))
    print(f"wrote {text.printable(str(folder))}: {size} of weights", flush=True)
    report = evaluate.load_and_compare(
        dense,
        LanguageModel(str(folder), dense.tokenizer),
        texts,
        evaluate.default_prompts(dense)[:_REPORT_PROMPTS],
        generated_shape=(_REPORT_ROWS, min(_REPORT_CONTEXT, context)),
        device=device,
    )
    print(f"\n{evaluate.as_text(report)}")
