"""Runs the benchmarks, and writes their tables as Markdown and JSON, with plots."""

import json

import torch

from . import (
    generation,
    kernels,
    layers,
    llama,
    plots,
    routes,
    scaling,
    selection,
    steps,
    traffic,
    updates,
)
from . import run as output
from .table import Table
from .timing import hardware

SECTIONS = {
    section.__name__.rpartition(".")[2]: section
    for section in (kernels, layers, routes, steps, llama, generation, scaling, selection, traffic, updates)
}


def main() -> None:
    parser = output.command("benchmarks", __doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="these sections")
    args = parser.parse_args()
    print(hardware(), end="\n\n")
    tables: dict[str, list[Table]] = {}
    for name in (name for name in SECTIONS if name in args.only):
        torch.manual_seed(0)
        tables[name] = []
        for table in SECTIONS[name].run():
            print(table.markdown(), flush=True)
            tables[name].append(table)
    markdown = [table.markdown() for section in tables.values() for table in section]
    (args.out / "results.md").write_text("\n".join([hardware() + "\n", *markdown]), encoding="utf-8")
    results = {name: [table.json() for table in section] for name, section in tables.items()}
    (args.out / "results.json").write_text(json.dumps({"hardware": hardware(), **results}, indent=1))
    plots.draw(tables, hardware(), args.out)
    print(f"Written to {args.out}")


if __name__ == "__main__":
    main()
