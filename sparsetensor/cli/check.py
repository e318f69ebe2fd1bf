"""`sparsetensor check`: its flags, and what it prints. The check itself is in `selfcheck/`."""

import argparse

from ..backends.selection import BackendName
from ..selfcheck import procedure, ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    parser.add_argument(
        "--backend", choices=[name.value for name in BackendName], help="(default: the device's own)"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        metavar="NAME",
        help="just these rows, such as scatter, product, training, timings",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")


def run(options: argparse.Namespace) -> int:
    """Print the report on the first rank, and return 1 on every rank if any case has failed on any."""
    backend = None if options.backend is None else BackendName(options.backend)
    with ranks.joined() as place:
        report = procedure.check(place, device=options.device, backend=backend, only=options.only)
        try:
            if place.rank == 0:
                print(report.as_json() if options.json else report, flush=True)
        except BrokenPipeError:  # A reader that has gone must not turn a failure into a success.
            if report.passed:
                raise
        finally:
            place.gather(None)  # A launcher ends all ranks once one has failed, so none may exit earlier.
    return 0 if report.passed else 1
