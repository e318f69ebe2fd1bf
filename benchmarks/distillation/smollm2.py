"""`sparsetensor prune` and then `sparsetensor distill` on SmolLM2, judged on four kinds of unseen text.

The folders and the commands' logs stay in `--out`, so an interrupted benchmark continues where it stopped.
"""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparsetensor.integrations.huggingface import from_pretrained
from sparsetensor.integrations.huggingface.calibration.own_text import sample_rows
from sparsetensor.integrations.huggingface.calibration.tokens import Rows
from sparsetensor.integrations.huggingface.measuring import accuracy, reply

from ..language_models import SMOLLM2
from ..masks.unseen import CONTEXT, PROMPTS, ROWS, unseen_rows
from ..run import Run, command_line
from ..table import Row, Table, formatted
from ..timing import DEVICE
from ..wikitext import add_text_arguments

SPARSITIES = ("50", "70")
# The held-out KL divergence after each number of tokens.
Curve = dict[int, float]


def _command(name: str, source: object, folder: Path, *options: object) -> None:
    """Run a command that writes the folder, unless it has done so before."""
    if not (folder / "config.json").exists():
        with open(folder.with_suffix(".log"), "a", encoding="utf-8") as log:
            words = [sys.executable, "-m", "sparsetensor", name, source, folder, *options]
            subprocess.run(list(map(str, words)), stdout=log, stderr=log, check=True)


def _curve(log: Path) -> Curve:
    """Read the held-out losses from the log of `sparsetensor distill`."""
    text = log.read_text(encoding="utf-8")
    context, rows = map(int, re.findall(r"rows of (\d+) tokens, (\d+) in each step", text)[-1])
    losses = re.findall(r"step (\d+): held-out loss (\S+)", text)
    return {int(step) * rows * context: float(loss) for step, loss in losses}


def measure(run: Run, sparsity: str, args: argparse.Namespace) -> None:
    pruned, distilled = (args.out / f"smollm2-{sparsity}-{name}" for name in ("pruned", "distilled"))
    length = ["--tokens", args.tokens] if args.tokens else ["--minutes", args.minutes]
    _command("prune", SMOLLM2, pruned, "--sparsity", f"{sparsity}%", "--text", args.text)
    _command("distill", pruned, distilled, "--teacher", SMOLLM2, *length, "--text", args.text)

    tokenizer, dense = (
        AutoTokenizer.from_pretrained(SMOLLM2),
        AutoModelForCausalLM.from_pretrained(SMOLLM2).to(DEVICE),
    )
    unseen = unseen_rows(tokenizer, args.eval_text.read_text(encoding="utf-8-sig"))
    texts = {kind: Rows.all_scored(ids) for kind, ids in unseen.items()}
    texts["Chat"] = sample_rows(dense, tokenizer, ROWS, 0, CONTEXT, "unseen", progress=False)
    divergences = []
    for folder in (pruned, distilled):
        model = from_pretrained(folder).to(DEVICE)
        by_kind = {kind: accuracy(dense, model, rows).kl_divergence for kind, rows in texts.items()}
        divergences.append(by_kind | {"Mean": statistics.mean(by_kind.values())})
        print(*(f"{folder.name}, {p!r}: {reply(model, tokenizer, p, 32)!r}" for p in PROMPTS[:4]), sep="\n")
    (before, after), curve = divergences, _curve(distilled.with_suffix(".log"))
    row: Row = {"Sparsity": f"{sparsity}%", "Tokens": formatted("{:,}", max(curve))}
    row |= {kind: formatted("{:.3f} to {:.3f}", before[kind], after[kind]) for kind in before}
    row["Lower by"] = formatted("{:.0%}", 1 - after["Mean"] / before["Mean"])
    points: list[Row] = [{"Tokens": tokens, "KL divergence": loss} for tokens, loss in curve.items()]
    tables = (
        Table("divergence", "KL divergence, pruned and then distilled", [row]),
        Table("curve", "On held-out rows", points),
    )
    run.add(f"distillation.smollm2.{sparsity}", tables, only=sparsity)


def plot(curves: dict[str, Curve]) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    for axes, (sparsity, curve) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items()):
        axes.plot([tokens / 1000 for tokens in curve], list(curve.values()), "o-")
        axes.set(
            title=f"SmolLM2-135M at {sparsity}%",
            xlabel="thousands of tokens trained on",
            ylim=(0, 1.1 * max(curve.values())),
        )
        axes.set(ylabel="held-out KL divergence, in nats per token")
        axes.grid(alpha=0.3)
    return figure


def main() -> None:
    parser = command_line("benchmarks.distillation.smollm2", __doc__)
    add_text_arguments(parser)
    parser.add_argument("--minutes", type=float, default=60, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, help="train on this many tokens, and not for --minutes")
    parser.add_argument(
        "--only", nargs="+", choices=SPARSITIES, default=SPARSITIES, help="the sparsities, in percent"
    )
    args = parser.parse_args()
    run = Run("distillation_smollm2", parser, args)
    for sparsity in args.only:
        measure(run, sparsity, args)
    logs = {sparsity: args.out / f"smollm2-{sparsity}-distilled.log" for sparsity in SPARSITIES}
    curves = {
        sparsity: _curve(log)
        for sparsity, log in logs.items()
        if log.with_suffix("").joinpath("config.json").exists()
    }
    run.save_plot(plot(curves), "distillation_smollm2", run.hardware)


if __name__ == "__main__":
    main()
