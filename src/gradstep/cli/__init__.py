"""The `gradstep` command: its subcommands, and how a failure reaches the user."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from gradstep.cli import epsilon, sample, train


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line and returns the exit status."""
    parser = _Parser(
        prog="gradstep", description="Train and sample recipes, or plan a private run."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in {"train": train, "sample": sample, "epsilon": epsilon}.items():
        command = commands.add_parser(name, help=module.HELP, description=module.DESCRIPTION)
        module.add_options(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(argv)
    try:
        options.run(options)
    except argparse.ArgumentTypeError as error:
        commands.choices[options.command].error(str(error))
    except KeyboardInterrupt as interrupt:
        print("gradstep: interrupted", *interrupt.args, sep=": ", file=sys.stderr)
        return 130
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"gradstep: error: {error}", file=sys.stderr)
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if re.search("unrecognized arguments|ambiguous option|invalid choice", message):
            # After a mistyped --seed, the stray number is a secret.
            message = re.sub(r"\b\d+\b", "N", message)
        self.exit(2, f"gradstep: error: {message} (see {self.prog} --help)\n")
