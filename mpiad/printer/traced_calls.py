"""The user's calls and numbers in a JAX program, which a recording has in its sites.

An equation's traceback has the frames that were running when it was traced. Only those since JAX
last called the user's code are used, since JAX may reuse that trace for another caller.
"""

import ast
import functools
import itertools
import sys
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from mpiad import compat
from mpiad.errors import Site
from mpiad.printer.places import place
from mpiad.trace import call_stacks
from mpiad.trace.call_stacks import Calls


def traced_sites(eqns: Sequence[JaxprEqn], base: Calls) -> list[Site | None]:
    """The site of each equation of a jaxpr that runs in the calls `base`.

    Consecutive equations from one function and one line of its caller count as one call.
    """
    numbers_of = functools.cache(_global_numbers)
    sites: list[Site | None] = []
    running: Calls = ()
    for eqn in eqns:
        frames = compat.user_frames(eqn)
        calls: Calls = ()
        for (_, caller), (function, site) in itertools.pairwise(frames):
            if function.startswith("<"):
                continue
            depth = len(calls)
            earlier = running[depth] if running[:depth] == calls and running[depth:] else None
            if not earlier or (earlier.function, earlier.caller) != (function, caller):
                earlier = call_stacks.new_call(function, _parameters(site), caller)
            calls = (*calls, earlier)
        running = calls
        if not frames:
            sites.append(None)
            continue
        _, site = frames[-1]
        if name := _jitted_function(eqn):
            calls = (*calls, call_stacks.new_call(name, (), site))
        sites.append(call_stacks.in_calls(site, base + calls, numbers_of(site.file)))
    return sites


def _jitted_function(eqn: JaxprEqn) -> str:
    """The name of the user's jitted function that the equation calls, if it calls one."""
    name: str = eqn.params.get("name", "")
    match compat.structure(eqn):
        case compat.PlainCall(body) if name.isidentifier() and not compat.is_of_jax(body):
            stacks = map(compat.user_frames, body.jaxpr.eqns)
            return name if any(frames and frames[0][0] == name for frames in stacks) else ""
    return ""


def _parameters(site: Site) -> tuple[str, ...]:
    """The parameters of the function that a line is in."""
    functions = [scope for scope in place(site).scopes if isinstance(scope, ast.FunctionDef)]
    return tuple(argument.arg for argument in functions[-1].args.args) if functions else ()


def _global_numbers(file: str) -> dict[str, float]:
    namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    found = next((names for names in namespaces if names.get("__file__") == file), {})
    return call_stacks.plain_numbers(found)
