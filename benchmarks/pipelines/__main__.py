"""Measure the p2p layer, the pipeline and the planner, on two CPU ranks over a link whose rate is limited."""

from functools import partial

from .. import network
from ..run import Run, command_line
from ..two_ranks import on_two_ranks
from .ranks import SECTIONS, measure


def main() -> None:
    parser = command_line("benchmarks.pipelines", __doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="these sections")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    network.enter_namespace("benchmarks.pipelines")
    run = Run("pipelines", parser, args)
    measured, _ = on_two_ranks(
        partial(measure, sections=args.only, rounds=max(2, args.rounds)), transport="mpi"
    )
    for name, tables in measured.items():
        run.add(f"pipelines.{name}", tables, only=name)


if __name__ == "__main__":
    main()
