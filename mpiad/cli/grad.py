"""The gradient of one of a script's variables with respect to others."""

import argparse
import os

from mpiad import files
from mpiad.cli import joining, launching, options, streams
from mpiad.errors import WrongCall
from mpiad.scripts import Script


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_script(parser, needs_ranks=False)
    options.add_derivative(parser, is_required=True)
    parser.add_argument(
        "--check",
        action="store_true",
        help="test the gradient, which runs the script a dozen times",
    )
    parser.add_argument("-o", dest="output", metavar="FILE.npz", help="save the gradients")
    parser.add_argument(
        "--join",
        action="append",
        default=[],
        metavar="NAME[=GRID]",
        help=(
            "save the ranks' blocks as one array: along the first axis, on a grid such as 2x3 or"
            " 1xn, or on that of the script's Cartesian communicator of this name"
        ),
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON, and the script's prints on standard error"
    )


def run(args: argparse.Namespace) -> int:
    script = Script(args.script, args.script_arguments)
    derivative = options.derivative(script, args)
    args.grids = joining.grids(args.join, derivative.variables, derivative.replicated)
    if args.output is not None:
        files.check_writable(args.output)
        if os.path.realpath(args.output) == os.path.realpath(script.path):
            raise WrongCall(f"-o {args.output} would overwrite the script. Name another file.")
    launching.become_ranks(args.n, args.words)
    output = streams.reserve_output() if args.json else os.dup(1)

    from mpiad.cli import on_ranks

    return on_ranks.run(lambda: on_ranks.gradient(script, derivative, args, output))
