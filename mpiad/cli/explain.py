"""Draw a script's communication beside its adjoint's, on simulated ranks and with no mpiexec."""

import argparse

from mpiad.cli import options, streams, verify
from mpiad.diagrams.diagram import check_path
from mpiad.scripts import Script


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_script(parser, needs_ranks=True)
    options.add_derivative(parser, is_required=False)
    verify.add_runs(parser)
    parser.add_argument(
        "-o",
        dest="output",
        metavar="FILE.html|.svg",
        help="also write a page to step through, or a picture",
    )


def run(args: argparse.Namespace) -> int:
    script = Script(args.script, args.script_arguments)
    gradient = verify.gradient_of(script, args)
    if args.output is not None:
        check_path(args.output)
    output = streams.reserve_output()

    from mpiad.diagrams import contents, drawing
    from mpiad.mpi_model import Operation, World

    worlds: list[World] = []
    inexact = set()

    def note(operation: Operation) -> None:
        if contents.is_inexact(operation):
            inexact.add(operation)

    report = verify.explored(
        script, args, gradient, worlds=worlds, on_post=None if gradient else note
    )
    diagram = drawing.draw(str(report), worlds, None if gradient else inexact)
    if args.output is not None:
        diagram.save(args.output)
    verify.write(f"{diagram}\n\n{report}", output)
    return verify.status(report)
