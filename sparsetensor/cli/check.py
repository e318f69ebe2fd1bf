"""`sparsetensor check`: its options and its output. The checks themselves are in `selfcheck/`."""

import argparse

from ..backends.selection import BackendName
from ..selfcheck import procedure, ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="the device to check, such as cpu or cuda:1 (default: the accelerator, if there is one)",
    )
    parser.add_argument(
        "--backend",
        choices=[name.value for name in BackendName],
        help="the backend to check (default: the one that the device uses)",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        metavar="NAME",
        help="run only these rows of the report, such as scatter, product, training, timings",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(options: argparse.Namespace) -> int:
    """Print the report on rank 0. Every rank returns 1 if a case has failed on any rank."""
    backend = None if options.backend is None else BackendName(options.backend)
    with ranks.joined() as place:
        report = procedure.check(place, device=options.device, backend=backend, only=options.only)
        try:
            if place.rank == 0:
                print(report.as_json() if options.json else report, flush=True)
        except BrokenPipeError:  # A closed pipe must not turn a failure into a success.
            if report.passed:
                raise
        finally:
            # A launcher kills all ranks when one fails, so no rank may exit before the report is printed.
            place.gather(None)
    return 0 if report.passed else 1
