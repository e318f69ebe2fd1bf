"""Measure speed, memory and traffic, and write the tables as Markdown and JSON, with plots."""

from importlib import import_module
from importlib.util import find_spec

import torch

from . import plots
from .run import Run, command_line

# Each is a module with a function `measure`.
SECTIONS = [
    "kernels",
    "layers",
    "routes",
    "steps",
    "llama",
    "generation",
    "scaling",
    "selection",
    "traffic",
    "updates",
]
if find_spec("triton"):
    SECTIONS += ["host_time", "product_counts"]
PLOTS = {"layers": plots.layers, "steps": plots.steps}


def main() -> None:
    parser = command_line("benchmarks", __doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="these sections")
    args = parser.parse_args()
    run = Run("results", parser, args)
    for name in (name for name in SECTIONS if name in args.only):
        torch.manual_seed(0)
        tables = run.add(name, import_module(f"benchmarks.{name}").measure(), only=name)
        if name in PLOTS:
            run.save_plot(PLOTS[name](tables), name, run.hardware, dpi=110)
    print(f"Written to {args.out}")


if __name__ == "__main__":
    main()
