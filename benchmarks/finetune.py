"""Run examples/finetune_distilgpt2.py with every method, and keep the table that it prints."""

import subprocess
import sys
from pathlib import Path

from .results import ROOT
from .run import Run, command_line
from .table import Table, formatted

METHODS = ("dense", "prune", "magnitude", "wanda", "snip", "gradual")


def table_from(output: str) -> Table:
    """Return the table that ends the example's output, after its last blank line."""
    *_, printed = output.strip().split("\n\n")
    (setup, *methods), *lines = (line.rsplit(maxsplit=len(METHODS)) for line in printed.splitlines())
    table = Table("methods", f"Fine-tuning, {setup}")
    for name, *figures in lines:
        cells = {method: formatted("{:,.5g}", float(figure)) for method, figure in zip(methods, figures)}
        table.rows.append({setup: name, **cells})
    return table


def main() -> None:
    parser = command_line("benchmarks.finetune", __doc__)
    parser.add_argument("--model", type=Path, help="the name or folder of another causal language model")
    parser.add_argument("--steps", type=int, default=100, help="default: %(default)s")
    args = parser.parse_args()
    run = Run("finetune", parser, args)
    options = [
        "--steps",
        str(args.steps),
        "--methods",
        *METHODS,
        *(["--model", args.model] if args.model else []),
    ]
    example = [sys.executable, ROOT / "examples" / "finetune_distilgpt2.py", *options]
    done = subprocess.run(example, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    run.add("finetune", [table_from(done.stdout)])


if __name__ == "__main__":
    main()
