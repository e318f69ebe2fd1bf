"""Measure Hugging Face models on CPU ranks: loading, a tensor-parallel step, mask updates and failures."""

from ..run import Run, command_line
from . import failures, loading, mask_updates, tensor_parallel

SECTIONS = {
    "loading": loading.measure,
    "tensor_parallel": tensor_parallel.measure,
    "update_memory": mask_updates.measure_memory,
    "update_time": mask_updates.measure_time,
    "failures": failures.measure,
}


def main() -> None:
    parser = command_line("benchmarks.across_ranks", __doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="these sections")
    args = parser.parse_args()
    run = Run("across_ranks", parser, args)
    for name in args.only:
        run.add(f"across_ranks.{name}", [SECTIONS[name]()], only=name)


if __name__ == "__main__":
    main()
