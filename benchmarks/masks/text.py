"""Singh and Bhatele's experiment at a small size: a GPT over the bytes of the King James Bible, dense against
Early-Bird tickets, with random masks and gradual pruning beside them."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

from examples.byte_gpt import GPT, read_text, sample

from .. import run as output
from ..datasets import king_james_bible
from ..table import Table
from ..timing import hardware
from .training import ORIGINAL, STYLES, Task, label, train

ROWS, CONTEXT = 12, 64
RUNS = [("dense", 0.0), *((method, s) for s in (0.8, 0.9) for method in ("Early-Bird", "random", "gradual"))]
RUNS.insert(2, (ORIGINAL, 0.8))


def task_on(text: torch.Tensor, steps: int, learning_rate: float) -> Task:
    """One piece in twenty is held out, from all over the text."""
    pieces = text[: len(text) // 2000 * 2000].view(-1, 2000)
    held_out = torch.arange(len(pieces)) % 20 == 0
    training = pieces[~held_out].flatten()
    validation = sample(pieces[held_out].flatten(), 256, CONTEXT, torch.Generator().manual_seed(0))
    return Task(
        lambda: GPT(blocks=3, width=256, heads=4, context=CONTEXT),
        lambda model, generator: model(sample(training, ROWS, CONTEXT, generator)),
        lambda model: math.exp(model(validation).item()),
        steps,
        learning_rate,
        budget="uniform",
        exclude=[nn.Embedding, "head"],
    )


def _report(runs: list[dict[str, Any]]) -> tuple[Table, Figure]:
    table, figure = Table("Validation perplexity a byte"), Figure((10, 4.2), layout="constrained")
    panels, dense = figure.subplots(1, 2, sharey=True), runs[0]["curve"][-1][2]
    for run in runs:
        name, (steps, seconds, scores) = label(run["method"], run["sparsity"]), zip(*run["curve"])
        row = {"run": name, "perplexity": f"{scores[-1]:.3f}", "over dense": f"{scores[-1] / dense - 1:+.1%}"}
        found = (run["found"] or "never") if "Early-Bird" in run["method"] else ""
        table.rows.append(row | {"seconds": seconds[-1], "ticket at step": found})
        for axes, x in zip(panels, (steps, seconds)):
            axes.plot(
                x,
                scores,
                STYLES.get(run["method"], "C9"),
                linestyle="--" if run["sparsity"] == 0.9 else "-",
                label=name,
            )
    panels[0].set(xlabel="steps", ylabel=table.title.lower(), ylim=(0.95 * dense, 1.8 * dense))
    panels[1].set(xlabel="seconds of training")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return table, figure


def main() -> None:
    parser = output.command("benchmarks.masks.text", __doc__)
    parser.add_argument("--text", type=Path, help="another text, of 40 kB or more")
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")
    # The dense model's best: it reaches 3.84 at 5e-4, 3.81 at 1e-3 and 4.22 at 2e-3.
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="default: %(default)s")
    args = parser.parse_args()
    text = read_text(args.text) if args.text else king_james_bible()
    if len(text) < 40_000 or args.steps < 5:
        parser.error("this needs 40 kB of text, and 5 steps")
    task = task_on(text, args.steps, args.learning_rate)
    train(task._replace(steps=5), "gradual", 0.9, 0)  # Compiles.
    runs = [train(task, method, sparsity, 0) for method, sparsity in RUNS]
    (args.out / "masks_text.json").write_text(json.dumps(runs))
    table, figure = _report(runs)
    print(hardware(), table.markdown(), sep="\n\n")
    output.save(figure, args.out / "masks_text.png", hardware())


if __name__ == "__main__":
    main()
