"""`sparsetensor prune` on real language models, beside other methods of pruning and beside quantization."""

import argparse
import copy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType, quants
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.pytorch_utils import Conv1D

import sparsetensor as st
from sparsetensor.integrations.huggingface import from_pretrained, generate_calibration
from sparsetensor.integrations.huggingface.calibration.mix import read_mix
from sparsetensor.integrations.huggingface.calibration.user_text import TextReader
from sparsetensor.integrations.huggingface.measuring import perplexity, reply

from ..language_models import SMOLLM2
from ..run import Run, command_line
from ..table import Row, Table, formatted
from ..timing import DEVICE
from ..wikitext import add_text_arguments
from .unseen import CONTEXT, PROMPTS, unseen_rows

METHODS = {"SparseGPT": "sparsegpt", "Wanda": "wanda", "magnitude": "magnitude"}
QUANTIZATIONS = {"8 bits (Q8_0)": GGMLQuantizationType.Q8_0, "4 bits (Q4_0)": GGMLQuantizationType.Q4_0}
# The command's defaults, which the other methods get too.
ROWS, OWN_SHARE, HELD_OUT_ROWS = 32, 0.75, 16
REPLY_TOKENS = 16


class Case(NamedTuple):
    """One run of the command. The other methods are measured beside it if it `has_peers`."""

    model: str
    sparsity: str = "50%"
    has_text: bool = True
    has_peers: bool = False


CASES = {
    "smollm2": Case(SMOLLM2, has_peers=True),
    "smollm2-no-text": Case(SMOLLM2, has_text=False),
    "smollm2-70": Case(SMOLLM2, "70%"),
    "smollm2-2of4": Case(SMOLLM2, "2:4"),
    "smollm2-360m": Case("HuggingFaceTB/SmolLM2-360M-Instruct", has_text=False),
    "gpt2": Case("openai-community/gpt2"),
}


class Subject:
    """A dense model, with the text on which others are compared with it."""

    def __init__(self, name: str, wikitext: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.dense = AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
        self._rows = unseen_rows(self.tokenizer, wikitext)
        self.perplexities = {kind: perplexity(self.dense, rows) for kind, rows in self._rows.items()}

    def cells(self, model: PreTrainedModel, nbytes: int) -> Row:
        """Return a model's size, and its perplexities relative to the dense model's."""
        ratios = {
            kind: formatted("{:,.2f}", perplexity(model, rows) / self.perplexities[kind])
            for kind, rows in self._rows.items()
        }
        print(ratios, flush=True)
        return {"MB": formatted("{:.0f}", nbytes / 1e6), **ratios}

    def empty_replies(self, model: PreTrainedModel) -> Row:
        replies = [reply(model, self.tokenizer, prompt, REPLY_TOKENS) for prompt in PROMPTS]
        print(*(f"{prompt!r}: {answer!r}" for prompt, answer in zip(PROMPTS, replies)), sep="\n", flush=True)
        return {f"Empty replies, of {len(PROMPTS)}": replies.count("")}


@torch.no_grad()
def quantized(dense: PreTrainedModel, kind: GGMLQuantizationType) -> tuple[PreTrainedModel, int]:
    """Return the model with its matrices rounded as llama.cpp stores them, and their size in that form.

    The embeddings and the head take 8 bits in either kind.
    """
    model, nbytes = copy.deepcopy(dense), 0
    for name, weight in model.named_parameters():
        if weight.dim() < 2:
            nbytes += weight.nbytes
            continue
        layer = model.get_submodule(name.rpartition(".")[0])
        matrix = weight.T if isinstance(layer, Conv1D) else weight
        is_large = isinstance(layer, torch.nn.Embedding) or layer is model.get_output_embeddings()
        own_kind = GGMLQuantizationType.Q8_0 if is_large else kind
        stored = quants.quantize(matrix.float().cpu().contiguous().numpy(), own_kind)
        matrix.copy_(torch.from_numpy(quants.dequantize(stored, own_kind)))
        nbytes += stored.nbytes
    return model, nbytes


def peers(subject: Subject, case: Case, text: Path) -> Iterator[tuple[str, Row]]:
    """Yield the results of other methods of pruning, on the command's calibration, and of quantization."""
    mix = read_mix(TextReader(subject.tokenizer, CONTEXT), [str(text)], ROWS, OWN_SHARE, HELD_OUT_ROWS)
    batches = [*mix.given.values(), *generate_calibration(subject.dense, subject.tokenizer, mix.own)]
    for label, method in METHODS.items():
        model = st.prune(copy.deepcopy(subject.dense), 0.5, batches, method=method, tune=0)
        yield f"{label}, {case.sparsity}", subject.cells(model, st.summary(model).packed_bytes)
    for label, kind in QUANTIZATIONS.items():
        yield label, subject.cells(*quantized(subject.dense, kind))


def run_command(case: Case, text: Path) -> tuple[PreTrainedModel, float]:
    """Run the command with its defaults, and return the model that it wrote and the minutes that it took."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["sparsetensor", "prune", case.model, folder, "--sparsity", case.sparsity]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", *command, *["--text", str(text)] * case.has_text], check=True)
        minutes = (time.perf_counter() - started) / 60
        return from_pretrained(folder).to(DEVICE), minutes


def measure(run: Run, key: str, args: argparse.Namespace) -> None:
    case = CASES[key]
    model, minutes = run_command(case, args.text)
    subject = Subject(case.model, args.eval_text.read_text(encoding="utf-8-sig"))
    name, ours = case.model.rpartition("/")[2], subject.cells(model, st.summary(model).packed_bytes)
    row: Row = {"Model": name, "Sparsity": case.sparsity, "`--text`": "WikiText" if case.has_text else "none"}
    row |= ours | {"Minutes": formatted("{:.1f}", minutes)}
    row |= subject.empty_replies(model) if subject.tokenizer.chat_template else {}
    run.add(f"command.{key}", [Table("defaults", "The command's defaults", [row])], only=key)
    if case.has_peers:
        dense: Row = {"MB": formatted("{:.0f}", st.summary(subject.dense).packed_bytes / 1e6)}
        dense |= {kind: formatted("{:.2f} ({:.1f})", 1, one) for kind, one in subject.perplexities.items()}
        results = {"dense": dense, f"`sparsetensor prune`, {case.sparsity}": ours}
        results |= peers(subject, case, args.text)
        rows: list[Row] = [{name: label, **cells} for label, cells in results.items()]
        run.add(
            f"masks.{key}", [Table("perplexity", f"{name}, perplexity relative to dense", rows)], only=key
        )


def main() -> None:
    parser = command_line("benchmarks.masks.pretrained", __doc__)
    add_text_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="the runs to make")
    args = parser.parse_args()
    run = Run("masks_pretrained", parser, args)
    for key in args.only:
        measure(run, key, args)


if __name__ == "__main__":
    main()
