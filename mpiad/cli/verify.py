"""Find the requests that would hang, on simulated ranks and with no mpiexec."""

import argparse
import copy
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from mpiad.cli import options, streams
from mpiad.errors import Error, WrongCall
from mpiad.scripts import Script

if TYPE_CHECKING:
    from mpiad.gradient.script import ScriptInvocation
    from mpiad.mpi_model import Operation, World
    from mpiad.verifier.report import Report

INCOMPLETE = 3


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_script(parser, needs_ranks=True)
    options.add_derivative(parser, is_required=False)
    add_runs(parser)
    parser.add_argument(
        "--json", action="store_true", help="print JSON, and the script's prints on standard error"
    )


def add_runs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runs",
        type=options.count_of("runs"),
        metavar="N",
        help="explore wildcards for so many runs, however long they take",
    )


def run(args: argparse.Namespace) -> int:
    script = Script(args.script, args.script_arguments)
    gradient = gradient_of(script, args)
    output = streams.reserve_output() if args.json else os.dup(1)
    report = explored(script, args, gradient)
    write(report.json() if args.json else str(report), output)
    return status(report)


def gradient_of(script: Script, args: argparse.Namespace) -> "_Gradient | None":
    """What the ranks run if the options ask for an adjoint, and otherwise None."""
    is_adjoint = args.of or args.wrt or args.replicated or args.objective is not None
    return _Gradient(script, options.derivative(script, args)) if is_adjoint else None


def explored(
    script: Script,
    args: argparse.Namespace,
    gradient: "_Gradient | None",
    worlds: "list[World] | None" = None,
    on_post: "Callable[[Operation], None] | None" = None,
) -> "Report":
    """Run the script or its gradient on simulated ranks, and return what was found."""
    from mpiad.verifier import scripts, search

    budget = search.Budget.of(args.runs)
    report = scripts.verify(
        script, args.n, budget, gradient, streams.nothing_printed, worlds, on_post, _start_mpiad
    )
    if gradient and gradient.wrong_call:
        raise gradient.wrong_call
    return report


def _start_mpiad() -> None:
    """Do what `import mpiad` does in any process but the command's."""
    from mpiad import public  # noqa: F401, RUF100


def write(text: str, output: int) -> None:
    streams.flush()
    with open(output, "w", encoding="utf-8", errors="backslashreplace") as stream:
        print(text, file=stream)


def status(report: "Report") -> int:
    return options.FAILED if report.findings else 0 if report.complete else INCOMPLETE


class _Gradient:
    """What each simulated rank runs in place of the script: the work of `mpiad grad`."""

    def __init__(self, script: Script, derivative: options.DerivativeOptions) -> None:
        self._script, self._derivative = script, derivative
        # The ranks copy it, so that the script is instrumented once.
        self._invocation: ScriptInvocation | None = None
        self.wrong_call: WrongCall | None = None

    def __call__(self, namespace: dict[str, object]) -> None:
        import mpiad  # noqa: F401, RUF100
        from mpiad.gradient.evaluation import Evaluation
        from mpiad.gradient.script import ScriptInvocation
        from mpiad.runtime.group import Group

        result, variables, replicated, objective = self._derivative
        try:
            self._invocation = self._invocation or ScriptInvocation(
                self._script, result, variables, replicated
            )
            invocation = copy.copy(self._invocation)
            Evaluation(Group.of(None), invocation, {"the call": "grad"}).value_and_grad(objective)
        except WrongCall as error:
            self.wrong_call = error
            raise
        except Error as error:
            error.args = (options.in_terms_of_options(error),)
            raise
