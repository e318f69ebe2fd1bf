"""The `sparsetensor` command's parser, and its dispatch to the module of each subcommand.

Each subcommand's module has `add_arguments(parser)` and `run(options)`, which may return an exit status.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from ..base import text
from ..selfcheck.target import installed_version
from . import check, conversion, distill, evaluate, inspect, plan, prune

_COMMANDS = {
    "prune": (prune, "prune a language model, and write it as a packed folder"),
    "distill": (distill, "train a pruned language model toward the dense one, and write it as a new folder"),
    "eval": (
        evaluate,
        "compare a pruned language model with the dense one: accuracy, replies, size and speed",
    ),
    "inspect": (inspect, "show each tensor's density, and its bytes in a packed and in a dense file"),
    "pack": (conversion, "convert a dense pruned checkpoint to a packed one, for sparsetensor.load"),
    "unpack": (conversion, "convert a packed checkpoint to ordinary dense safetensors"),
    "plan": (
        plan,
        "find the fastest way to distribute a model over GPUs, and predict dense and sparse step times",
    ),
    "check": (check, "test the kernels on this machine against plain torch, and time them"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `sparsetensor` command.

    Args:
        arguments: the command-line arguments. By default, `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 130 after Ctrl-C, and 141 if a closed pipe stopped the work. It is 1
        after an error, a failed check or a plan that does not fit, and the cause has then been printed.

    Raises:
        SystemExit: the arguments are wrong, or ask for help or for the version.
    """
    options = _parser().parse_args(arguments)
    command, _ = _COMMANDS[options.command]
    try:
        return command.run(options) or 0
    except BrokenPipeError:  # As after `| head`. Redirect stdout, or the flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if command is inspect else 141  # Printing is all that `inspect` does.
    except (ValueError, OSError) as error:
        print(f"sparsetensor {options.command}: {text.printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "sparsetensor",
        description="Prune models, inspect and convert checkpoints, plan a cluster, and check this machine.",
    )
    version = installed_version("sparsetensor") or "from a source tree"
    parser.add_argument("--version", action="version", version=f"sparsetensor {version}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (command, purpose) in _COMMANDS.items():
        command.add_arguments(
            subparsers.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        )
    return parser
