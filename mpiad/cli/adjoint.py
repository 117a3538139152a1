"""Print a script's adjoint as a Python module that needs only NumPy and mpi4py."""

import argparse
import os
from pathlib import Path

from mpiad.cli import launching, options, streams
from mpiad.errors import WrongCall
from mpiad.scripts import Script


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_script(parser, needs_ranks=False)
    options.add_derivative(parser, is_required=True)
    parser.add_argument(
        "-o",
        dest="output",
        metavar="FOLDER",
        help="save it there as SCRIPT_adjoint.py, with its .npz",
    )


def run(args: argparse.Namespace) -> int:
    script = Script(args.script, args.script_arguments)
    derivative = options.derivative(script, args)
    path = None if args.output is None else _module_path(args.output, script)
    launching.become_ranks(args.n, args.words)
    output = streams.reserve_output() if path is None else os.dup(1)

    from mpiad.cli import on_ranks

    return on_ranks.run(lambda: on_ranks.adjoint(script, derivative, path, output))


def _module_path(folder: str, script: Script) -> Path:
    """Where the module will be saved. It is checked first, so that no work is lost."""
    path = Path(folder, f"{Path(script.path).stem}_adjoint.py")
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise WrongCall(
            f"Cannot write to {folder}: {nearest} is not a folder that you can write to. "
            "Name another."
        )
    return path
