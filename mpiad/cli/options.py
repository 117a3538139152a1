"""The options that the commands share, and errors in their terms."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

from mpiad.errors import Error, WrongCall
from mpiad.scripts import Script, Variable, check_result, find_variable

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

    result: str
    variables: list[Variable]
    replicated: list[str]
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
        help="the top-level variable that is the result",
    )
    parser.add_argument(
        "--wrt",
        required=is_required,
        action="append",
        metavar="NAME[@LINE]",
        help=(
            "a top-level variable to differentiate with respect to, as it is assigned or as it"
            " stands after LINE"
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
        help="a --wrt variable that is one variable, shared by all ranks",
    )


def derivative(script: Script, args: argparse.Namespace) -> DerivativeOptions:
    """Find the variables that the options name in the script, before it runs."""
    if not args.of or not args.wrt:
        raise WrongCall("--of and --wrt go together. Give both.")
    result, texts = check_result(script, args.of), list(dict.fromkeys(args.wrt))
    variables = [find_variable(script, text) for text in texts]
    counts = Counter(variable.name for variable in variables)
    variables = [
        v._replace(label=text) if counts[v.name] > 1 else v for v, text in zip(variables, texts)
    ]
    names = {
        text: v.name for text, v in zip(texts, variables) for text in (text, text.partition("@")[0])
    }
    for name in args.replicated:
        if name not in names:
            raise WrongCall(
                f"--replicated {name}: that is none of the --wrt variables, {', '.join(texts)}."
            )
    if isinstance(args.objective, int) and args.n and args.objective >= args.n:
        raise WrongCall(f"--objective {args.objective}, but the ranks are 0 to {args.n - 1}.")
    return DerivativeOptions(
        result, variables, [names[name] for name in args.replicated], args.objective
    )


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
