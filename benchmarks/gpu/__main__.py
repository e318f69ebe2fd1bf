"""Run the check, the tests and the benchmarks on a GPU, in parts that each end within ten minutes."""

import argparse
import importlib.util
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from sparsetensor.files.atomic import replacing

from .. import environment, results
from ..results import ROOT, Results
from ..run import command_line, why_not_record
from ..table import StoredRow, StoredTable, markdown
from . import carrying, parts
from .parts import MOST_SECONDS, PARTS, Ending, Outcome

# A reply from a borrowed machine may be short. The log has everything.
_LINES_SHOWN = 40


def _parser() -> argparse.ArgumentParser:
    parser = command_line("benchmarks.gpu", __doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts")
    parser.add_argument(
        "--seconds", type=float, default=MOST_SECONDS, help="for each part (default and most: %(default)s)"
    )
    parser.add_argument("--rehearse", action="store_true", help="on the CPU with tiny sizes; never recorded")
    parser.add_argument(
        "--from", dest="carried", nargs="+", type=Path, metavar="FILE", help="run nothing, and --record these"
    )
    return parser


def _earlier_results(path: Path, *, rehearsal: bool) -> Results:
    """Return what earlier parts have left in the output folder, or else empty results."""
    hardware = environment.hardware() | ({"gpu": "none"} if rehearsal else {})
    if not path.exists():
        return results.empty("a rehearsal" if rehearsal else hardware["gpu"], hardware)
    if (earlier := results.read(path))["hardware"] != hardware:
        raise ValueError(f"{path} is from another kind of machine: give another --out")
    return earlier


def _outcome_row(part: str, outcome: Outcome) -> StoredRow:
    return {
        "Part": part,
        "Outcome": outcome.ending.value,
        "Seconds": round(outcome.seconds),
        "Summary": outcome.summary,
    }


def _fuller(new: dict[str, StoredTable], old: dict[str, StoredTable]) -> dict[str, StoredTable]:
    """Return the new tables, but the old ones where a second try at a part has ended sooner."""
    return old | {
        name: table
        for name, table in new.items()
        if name not in old or len(table["rows"]) >= len(old[name]["rows"])
    }


def _run_parts(args: argparse.Namespace, path: Path, root: Path) -> bool:
    """Run the parts, write the results and the log after each, and return whether none failed or was cut."""
    measured, commit = _earlier_results(path, rehearsal=args.rehearse), environment.clean_commit(root)
    if args.record and (
        reason := carrying.why_not_a_gpus(measured)
        or why_not_record(args.record, measured["hardware"], commit, root)
    ):
        raise ValueError(f"cannot record: {reason}")
    print(
        "A rehearsal with the CPU's kernels, not Triton's. " * args.rehearse
        + environment.describe(measured["hardware"])
    )
    for package, loss in parts.OPTIONAL_PACKAGES.items():
        if not importlib.util.find_spec(package):
            print(f"{package} is missing: {loss}.")
    outcomes, source = {}, carrying.source_digest(root)
    for part in (part for part in PARTS if part in args.only):
        print(f"\n== {part}", flush=True)
        outcome = outcomes[part] = parts.run(part, args.seconds, rehearsal=args.rehearse)
        ending = {"title": "How the part ended", "rows": [_outcome_row(part, outcome)]}
        kept = outcome.tables
        if (earlier := measured["sections"].get(f"gpu.{part}")) and earlier.get("source") == source:
            kept = _fuller(kept, earlier["tables"])
        measured["sections"][f"gpu.{part}"] = {
            "command": f"python -m benchmarks.gpu{' --rehearse' * args.rehearse} --only {part}",
            "commit": commit,
            "versions": environment.versions(),
            "tables": kept | {"outcome": ending},
            "source": source,
        }
        with replacing(path) as draft:
            results.write(draft, measured)
        tables = "".join(f"\n{one['title']}\n\n{markdown(one['rows'])}" for one in outcome.tables.values())
        with path.with_suffix(".log").open("a", encoding="utf-8") as log:
            log.write(f"== {part}: {outcome.ending}\n{outcome.output}{tables}\n")
        print(*outcome.output.splitlines()[-_LINES_SHOWN:], tables, sep="\n", flush=True)
    print(markdown([_outcome_row(part, outcome) for part, outcome in outcomes.items()]))
    if "targets" in outcomes:
        print("A benchmark's part passes once it has measured. Its tables say which targets are met.")
    print(f"Written to {path} and {path.with_suffix('.log')}")
    return not any(outcome.ending in (Ending.FAILED, Ending.CUT) for outcome in outcomes.values())


def main(arguments: Sequence[str] | None = None, root: Path = ROOT) -> int:
    """Run the command, and return its exit status. `root` is the repository that `--record` changes."""
    parser = _parser()
    args = parser.parse_args(arguments)
    if not 0 < args.seconds <= MOST_SECONDS:
        parser.error(f"--seconds must be above 0 and at most {MOST_SECONDS}")
    if args.carried and not args.record:
        parser.error("--from needs --record MACHINE")
    if not (args.carried or args.rehearse or torch.cuda.is_available()):
        message = f"There is no GPU here that torch {torch.__version__} can use, so nothing was run."
        parser.exit(1, f"{message} `make gpu ARGS=--rehearse` tries every part on the CPU.\n")
    path = args.out / ("rehearsal.json" if args.rehearse else "gpu.json")
    try:
        passed = bool(args.carried) or _run_parts(args, path, root)
        if args.record:
            for name in carrying.record_files(args.record, args.carried or [path], root):
                print(f"{name} measured other code, and is left out.")
            print(f"Recorded in {results.MACHINES / args.record}.json and the docs.")
    except (ValueError, OSError) as error:
        parser.exit(1, f"{error}\n")
    except KeyboardInterrupt:
        return 130
    return 0 if passed else 1


if __name__ == "__main__":
    # Either signal ends the running part too. A part also inherits no shell's order to ignore Ctrl-C.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    sys.exit(main())
