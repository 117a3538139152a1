"""The part of a command that runs on every rank of a job."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from mpiad import public  # noqa: F401, RUF100
from mpiad.cli import joining, options, streams
from mpiad.cli.results import RankGradient, Results
from mpiad.errors import Error, without_own_frames
from mpiad.gradient import checking
from mpiad.gradient.agreement import Options
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.script import ScriptInvocation
from mpiad.printer import calling
from mpiad.printer.source import other_files
from mpiad.runtime import failure, progress, waiting
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.scripts import Script

_GRACE_SECONDS = 2.0


def run(work: Callable[[], None]) -> int:
    """Do the work on this rank, and return the exit status.

    An error that every rank has is printed once, and any other ends the job.
    """
    comm = waiting.duplicate(MPI.COMM_WORLD, "the command")
    try:
        work()
    except Error as error:
        if not waiting.completes(comm.Ibarrier(), _GRACE_SECONDS):
            failure.abort(options.report(error))
        return int(comm.bcast(options.report(error) if comm.rank == 0 else None))
    except SystemExit as ending:
        print(
            f"mpiad: on rank {comm.rank} the script failed with sys.exit({ending.code!r}).",
            file=sys.stderr,
        )
        failure.abort(options.FAILED)
    except Exception as error:
        error.__traceback__ = without_own_frames(error.__traceback__) or error.__traceback__
        print(f"mpiad: the script failed on rank {comm.rank}:", file=sys.stderr)
        sys.__excepthook__(type(error), error, error.__traceback__)
        failure.abort(options.FAILED)
    return 0


def _prepared(
    call: str, script: Script, derivative: options.DerivativeOptions
) -> tuple[Group, ScriptInvocation, Options]:
    """The group, the run of the script, and the options on which the ranks must agree."""
    result, variables, replicated, objective = derivative
    agreed: Options = {"the call": call, "objective=": objective, "replicated=": replicated}
    return Group.of(None), ScriptInvocation(script, result, variables, replicated), agreed


def gradient(
    script: Script, derivative: options.DerivativeOptions, args: argparse.Namespace, output: int
) -> None:
    """`mpiad grad`. Rank 0 writes the results to the descriptor `output`."""
    group, invocation, agreed = _prepared("grad", script, derivative)
    table = None
    with progress.shown(group.rank == 0):
        # First, so that the script's files are those of the run that was not perturbed.
        if args.check:
            with streams.no_output():
                table = checking.check(group, invocation, derivative.objective, agreed)
        evaluation = Evaluation(group, invocation, agreed)
        value, _, _ = evaluation.value_and_grad(derivative.objective)
    places = joining.places(args.grids, invocation.namespace)
    grids = [args.grids.get(label) for label in invocation.groups]
    leaves = invocation.names, invocation.groups, invocation.is_replicated, evaluation.unsummed
    mine = list(map(RankGradient, *leaves, grids, map(places.get, grids)))
    streams.flush()
    shares = group.comm.gather(mine)
    with group.together():
        if shares is not None:
            results = Results(invocation.result, float(value), derivative.variables, shares)
            with open(output, "w", encoding="utf-8") as stream:
                print(results.json() if args.json else results.text(), file=stream)
                if table:
                    print(table, file=sys.stderr if args.json else stream)
            for hint in results.hints(invocation.fixed_integers, is_saved=args.output is not None):
                print("mpiad:", hint, file=sys.stderr)
            if args.output is not None:
                results.save(args.output)
            results.check_joined()


def adjoint(
    script: Script, derivative: options.DerivativeOptions, path: Path | None, output: int
) -> None:
    """`mpiad adjoint`. Rank 0 saves the module, or writes it to the descriptor `output`."""
    group, invocation, agreed = _prepared("adjoint_source", script, derivative)
    with progress.shown(group.rank == 0):
        source = calling.of_script(group, invocation, derivative.objective, agreed)
    streams.flush()
    with group.together():
        if group.rank == 0:
            if path is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                source.save(path)
            elif needed := " and ".join(other_files(source)):
                notice = f"mpiad: this module needs {needed} to run. -o FOLDER saves all it needs."
                print(notice, file=sys.stderr)
            with open(output, "w", encoding="utf-8") as stream:
                stream.write(str(source) if path is None else f"Wrote {path}\n")
