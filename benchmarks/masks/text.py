"""Singh and Bhatele's experiment at a small size: a GPT over the bytes of the King James Bible, dense against
Early-Bird tickets, with random masks and gradual pruning beside them."""

import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

from examples.byte_gpt import GPT, read_text, sample

from ..datasets import king_james_bible
from ..run import Run, command_line
from ..table import Table, formatted
from .training import COLOURS, Method, Outcome, Task, compile_kernels, ticket_steps, train, write_curves

SEQUENCES, CONTEXT = 12, 64
CASES = [
    (Method.DENSE, 0.0),
    *(
        (method, 0.8)
        for method in (Method.EARLY_BIRD, Method.ORIGINAL_EARLY_BIRD, Method.RANDOM, Method.GRADUAL)
    ),
    *((method, 0.9) for method in (Method.EARLY_BIRD, Method.RANDOM, Method.GRADUAL)),
]


def task_on(text: torch.Tensor, steps: int, learning_rate: float, width: int = 256) -> Task:
    """Return the task of predicting the next byte. One piece in twenty is held out, from all over."""
    pieces = text[: len(text) // 2000 * 2000].view(-1, 2000)
    held_out = torch.arange(len(pieces)) % 20 == 0
    training = pieces[~held_out].flatten()
    validation = sample(pieces[held_out].flatten(), 256, CONTEXT, torch.Generator().manual_seed(0))
    return Task(
        build_model=lambda: GPT(blocks=3, width=width, heads=4, context=CONTEXT),
        loss=lambda model, generator: model(sample(training, SEQUENCES, CONTEXT, generator)),
        score=lambda model: math.exp(model(validation).item()),
        steps=steps,
        learning_rate=learning_rate,
        budget="uniform",
        exclude=[nn.Embedding, "head"],
    )


def perplexity_table(outcomes: list[Outcome], dense: Outcome) -> Table:
    """Return a row for each run, which compares it with the dense one."""
    table = Table("perplexity", "Validation perplexity a byte")
    for outcome in outcomes:
        excess = outcome.final.score / dense.final.score - 1
        table.rows.append(
            {
                "Run": outcome.label,
                "Perplexity per byte": formatted("{:.3f}", outcome.final.score),
                "Relative to dense": "" if outcome is dense else formatted("{:+.1%}", excess),
                "Seconds": formatted("{:.0f}", outcome.final.seconds),
                "Ticket at step": ticket_steps([outcome]),
            }
        )
    return table


def _plot(outcomes: list[Outcome], dense: Outcome) -> Figure:
    figure = Figure((10, 4.2), layout="constrained")
    by_steps, by_seconds = figure.subplots(1, 2, sharey=True)
    for outcome in outcomes:
        steps, seconds, scores = zip(*outcome.curve)
        linestyle = "--" if outcome.sparsity == 0.9 else "-"
        for axes, x in ((by_steps, steps), (by_seconds, seconds)):
            axes.plot(x, scores, COLOURS[outcome.method], linestyle=linestyle, label=outcome.label)
    limits = 0.95 * dense.final.score, 1.8 * dense.final.score
    by_steps.set(xlabel="steps", ylabel="validation perplexity a byte", ylim=limits)
    by_seconds.set(xlabel="seconds of training")
    figure.legend(*by_steps.get_legend_handles_labels(), loc="outside right center")
    return figure


def main() -> None:
    parser = command_line("benchmarks.masks.text", __doc__)
    parser.add_argument("--text", type=Path, help="another text, of 40 kB or more")
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")
    # The dense model's best: it reaches 3.84 at 5e-4, 3.81 at 1e-3 and 4.22 at 2e-3.
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="default: %(default)s")
    args = parser.parse_args()
    text = read_text(args.text) if args.text else king_james_bible()
    if len(text) < 40_000 or args.steps < 5:
        parser.error("this needs 40 kB of text, and 5 steps")
    run = Run("masks_text", parser, args)
    task = task_on(text, args.steps, args.learning_rate)
    compile_kernels(task)
    outcomes = [train(task, method, sparsity, seed=0) for method, sparsity in CASES]
    dense = next(outcome for outcome in outcomes if outcome.method is Method.DENSE)
    run.add("masks.text", [perplexity_table(outcomes, dense)])
    write_curves(args.out / "masks_text_curves.json", outcomes)
    run.save_plot(_plot(outcomes, dense), "masks_text", run.hardware)


if __name__ == "__main__":
    main()
