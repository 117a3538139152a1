"""The `mpiad` command.

Each command is a module with `configure(parser)` and `run(args)`, and the first line of its
docstring is its help. A command loads JAX and MPI only once it needs them.
"""

import argparse
import sys
from collections.abc import Sequence

from mpiad.cli import adjoint, doctor, explain, grad, verify
from mpiad.cli.options import report
from mpiad.errors import Error

_COMMANDS = {
    "grad": grad,
    "verify": verify,
    "adjoint": adjoint,
    "explain": explain,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(
        "mpiad", description="Gradients of MPI programs.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        epilog = "Arguments after -- go to the script."
        summary = str(module.__doc__).split("\n")[0]
        module.configure(
            commands.add_parser(
                name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
            )
        )
    args = parser.parse_args(words[:end])
    args.words, args.script_arguments = words, words[end + 1 :]
    try:
        return int(_COMMANDS[args.command].run(args))
    except Error as error:
        return report(error)
