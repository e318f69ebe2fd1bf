"""Measure speed, memory and traffic, and write the tables as Markdown and JSON, with plots."""

import torch

from . import generation, kernels, layers, llama, plots, routes, scaling, selection, steps, traffic, updates
from .run import Run, command_line

SECTIONS = {
    section.__name__.rpartition(".")[2]: section
    for section in (kernels, layers, routes, steps, llama, generation, scaling, selection, traffic, updates)
}
PLOTS = {"layers": plots.layers, "steps": plots.steps}


def main() -> None:
    parser = command_line("benchmarks", __doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="these sections")
    args = parser.parse_args()
    run = Run("results", parser, args)
    for name in (name for name in SECTIONS if name in args.only):
        torch.manual_seed(0)
        tables = run.add(name, SECTIONS[name].measure(), only=name)
        if name in PLOTS:
            run.save_plot(PLOTS[name](tables), name, run.hardware, dpi=110)
    print(f"Written to {args.out}")


if __name__ == "__main__":
    main()
