"""The options that the commands share, and errors in their terms."""

import argparse
import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

from mpiad.errors import Error, WrongCall
from mpiad.scripts import (
    Reference,
    Script,
    ScriptResult,
    ScriptVariable,
    find_result,
    find_variable,
    parse_reference,
    split_line,
)

FAILED, WRONG_CALL = 1, 2

_AS_OPTIONS = {
    r'objective="?(\w+)"?': r"--objective \1",
    "objective=": "--objective",
    "replicated=": "--replicated",
    "If an argument is": "If a --wrt variable is",
    r"\b([Tt])he function\b(?! has no)": r"\1he script",
}


class DerivativeOptions(NamedTuple):
    """What `--of`, `--wrt`, `--replicated` and `--objective` ask for."""

    result: ScriptResult
    variables: list[ScriptVariable]
    replicated: list[Reference]
    objective: Literal["sum", "mean"] | int | None


def add_script(parser: argparse.ArgumentParser, needs_ranks: bool) -> None:
    parser.add_argument(
        "script", metavar="SCRIPT", help="an mpi4py program, as you would pass it to python"
    )
    parser.add_argument(
        "-n", type=count_of("ranks"), required=needs_ranks, metavar="N", help="the number of ranks"
    )


def add_derivative(parser: argparse.ArgumentParser, is_required: bool) -> None:
    parser.add_argument(
        "--of",
        required=is_required,
        metavar="NAME",
        help="the variable that is the result, at the top level or in a function such as main",
    )
    parser.add_argument(
        "--wrt",
        required=is_required,
        action="append",
        metavar="NAME[@LINE]",
        help=(
            "a variable to differentiate with respect to, or a part of one such as args.nu or "
            "config['nu'], as it is assigned or as it stands after LINE"
        ),
    )
    parser.add_argument(
        "--objective",
        type=_objective,
        metavar="sum|mean|RANK",
        help="which number is meant, if each rank has a result of its own",
    )
    parser.add_argument(
        "--replicated",
        action="append",
        default=[],
        metavar="NAME",
        help="a --wrt variable, or a part of one, that is one variable shared by all ranks",
    )


def derivative(script: Script, args: argparse.Namespace) -> DerivativeOptions:
    """Find the variables that the options name in the script, before it runs."""
    if not args.of or not args.wrt:
        raise WrongCall("--of and --wrt go together. Give both.")
    result = find_result(script, args.of)
    variables = _variables(script, list(dict.fromkeys(args.wrt)))
    replicated = []
    for text in args.replicated:
        reference = parse_reference(split_line(text)[0])
        if not reference or not any(v.reference.holds(reference) for v in variables):
            wrt = ", ".join(args.wrt)
            raise WrongCall(f"--replicated {text}: that is none of the --wrt variables, {wrt}.")
        replicated.append(reference)
    if isinstance(args.objective, int) and args.n and args.objective >= args.n:
        raise WrongCall(f"--objective {args.objective}, but the ranks are 0 to {args.n - 1}.")
    return DerivativeOptions(result, variables, replicated, args.objective)


def _variables(script: Script, texts: list[str]) -> list[ScriptVariable]:
    """The `--wrt` variables. One that is taken at two lines has those in its labels."""
    variables = [find_variable(script, text) for text in texts]
    for (first, one), (second, other) in itertools.permutations(zip(texts, variables), 2):
        if one.line == other.line and one.reference.holds(other.reference):
            raise WrongCall(f"--wrt {first} includes --wrt {second}. Give one or the other.")
    counts = Counter(variable.reference for variable in variables)
    return [
        variable._replace(label=text) if counts[variable.reference] > 1 else variable
        for variable, text in zip(variables, texts)
    ]


def report(error: Error) -> int:
    """Print an error, and return the exit status."""
    print("mpiad:", in_terms_of_options(error), file=sys.stderr, flush=True)
    return WRONG_CALL if isinstance(error, WrongCall) else FAILED


def in_terms_of_options(error: Error) -> str:
    """The error's text, with the command's options in place of the functions' keywords."""
    lines = str(error).split("\n")
    for pattern, replacement in _AS_OPTIONS.items():
        lines = [
            line if line.startswith(" ") else re.sub(pattern, replacement, line) for line in lines
        ]
    return "\n".join(lines)


def count_of(things: str) -> Callable[[str], int]:
    """An argparse type for a positive number of things."""

    def count(text: str) -> int:
        if not text.isdecimal() or not int(text):
            raise argparse.ArgumentTypeError(
                f"expected a number of {things}, 1 or more, and got {text!r}"
            )
        return int(text)

    return count


def _objective(text: str) -> str | int:
    if text not in ("sum", "mean") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected sum, mean or a rank, and got {text!r}")
    return int(text) if text.isdecimal() else text
