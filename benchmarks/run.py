"""What every benchmark command shares: its `--out` and `--record` options, and the writing of its results."""

import argparse
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from . import environment, manual, results
from .results import Hardware, Section
from .table import StoredTable, Table, markdown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# These options say where files are, or which sections run. They change no figure.
_LEFT_OUT_OF_COMMANDS = ("out", "record", "data", "only")


def command_line(module: str, description: str | None) -> argparse.ArgumentParser:
    """Return the parser of `python -m module`, with the options that every benchmark has."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("--out", type=_folder, default="benchmarks/results", help="default: %(default)s")
    parser.add_argument(
        "--record",
        type=_machine_name,
        metavar="MACHINE",
        help=f"also merge the results into {results.MACHINES}/MACHINE.json, and regenerate the manual",
    )
    return parser


def _folder(name: str) -> Path:
    """Make the folder at once, so that no run measures for minutes and then cannot write."""
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot make the folder {name!r}: {error.strerror}") from None
    return Path(name)


def _machine_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", name) or name.endswith(".json"):
        raise argparse.ArgumentTypeError(f"{name!r} is not a machine's name: give one like epyc-zen4")
    return name


def why_not_record(machine: str, here: Hardware, commit: str | None, root: Path) -> str | None:
    """Return what would make the machine's file untrue, if results from this hardware and commit would."""
    if commit is None:
        return "results must name the commit that they measure, so commit or stash every change first"
    machines = results.recorded(root)
    if machine not in machines:
        same = [name for name, other in machines.items() if other["hardware"] == here]
        return f"this kind of machine has a file already, so use --record {same[0]}" if same else None
    differences = [
        f"{fact} is {here.get(fact)!r} here and {value!r} there"
        for fact, value in machines[machine]["hardware"].items()
        if value is not None and value != here.get(fact)
    ]
    if differences:
        return f"{machine} is another kind of machine ({'; '.join(differences)}), so give a new name"
    return None


def record(machine: str, hardware: Hardware, sections: dict[str, Section], root: Path) -> None:
    """Merge sections into the machine's file, and bring the manual up to date."""
    path = root / results.MACHINES / f"{machine}.json"
    merged = results.read(path) if path.exists() else results.empty(machine, hardware)
    merged["sections"] |= sections
    results.write(path, merged)
    manual.regenerate(root)


class Run:
    """One run of a benchmark command. Make it before measuring, since it exits if it could not record.

    Args:
        name: The stem of the JSON and Markdown files that the run writes to `--out`.
        parser: The command's parser, from `command_line`.
        args: What that parser returned.
        root: The repository that `--record` changes.
    """

    def __init__(
        self, name: str, parser: argparse.ArgumentParser, args: argparse.Namespace, root: Path = results.ROOT
    ) -> None:
        self._name, self._root = name, root
        self._out: Path = args.out
        self._machine: str | None = args.record
        self._command = _command(parser, args)
        self._commit = environment.clean_commit(root)
        self._results = results.empty(self._machine or "this machine", environment.hardware())
        here = self._results["hardware"]
        if self._machine and (reason := why_not_record(self._machine, here, self._commit, root)):
            parser.error(f"cannot record: {reason}")
        self.hardware = environment.describe(here)
        self._markdown = [self.hardware + "\n"]
        print(self.hardware, end="\n\n", flush=True)

    def add(self, section: str, tables: Iterable[Table], *, only: str | None = None) -> dict[str, Table]:
        """Print a section's tables as they are measured, write them, and record them if that was asked for.

        Args:
            section: The section's name in a results file. Recording replaces a section of that name whole.
            tables: Its tables. There are none if the section does not apply to this machine.
            only: The value of `--only` that measures just this section, if the command has several.

        Returns:
            The tables by name.
        """
        measured: dict[str, Table] = {}
        stored: dict[str, StoredTable] = {}
        for table in tables:
            measured[table.name], stored[table.name] = table, table.stored()
            self._markdown.append(f"### {table.title}\n\n{markdown(stored[table.name]['rows'])}")
            print(self._markdown[-1], flush=True)
        if not measured:
            return measured
        self._results["sections"][section] = {
            "command": f"{self._command} --only {only}" if only else self._command,
            "commit": self._commit,
            "versions": environment.versions(),
            "tables": stored,
        }
        results.write(self._out / f"{self._name}.json", self._results)
        (self._out / f"{self._name}.md").write_text("\n".join(self._markdown), encoding="utf-8")
        if self._machine:
            sections = {section: self._results["sections"][section]}
            record(self._machine, self._results["hardware"], sections, self._root)
        return measured

    def save_plot(self, figure: "Figure", name: str, caption: str, dpi: int = 100) -> None:
        """Write a plot to `--out` as `name`.png, with the caption below it."""
        figure.supxlabel(caption, fontsize="small", color="gray")
        figure.savefig(self._out / f"{name}.png", dpi=dpi)


def _command(parser: argparse.ArgumentParser, args: argparse.Namespace) -> str:
    """Return the command with the options that differ from their defaults. A path loses its folder."""
    words = []
    for option, value in vars(args).items():
        if option not in _LEFT_OUT_OF_COMMANDS and value != parser.get_default(option):
            words += [f"--{option.replace('_', '-')}", value.name if isinstance(value, Path) else str(value)]
    return f"{parser.prog} {shlex.join(words)}".rstrip()
