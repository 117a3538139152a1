"""A copy of a program whose statements are numbered and whose variables are named.

Both survive the transformer. A number travels in each equation's name stack. A name is an identity
primitive, whose transpose names the cotangent.

The same primitive marks a *border*, where a value enters or leaves a call of the user's. The
cotangents from within the call are then added up there, apart from the caller's. Its `kind` is
"name" or "border", or else "role" for a nameless part of an expression, or "alias" for a value that
a call is given a second time.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from mpiad import compat
from mpiad.compat import Cond, PlainCall, Program, Scan, While
from mpiad.errors import Site
from mpiad.printer.places import (
    UserStatement,
    parameter_names,
    place,
    repeated_parameters,
    result_name,
)
from mpiad.rules import RULES, is_differentiable
from mpiad.trace.call_stacks import Calls, SiteInCall, shared_calls
from mpiad.transform.plan import Values
from mpiad.typing import Array

_NUMBER = re.compile(r"@(\d+)@")
# What the result of each of these is called, if the program has no name for it.
_ROLES = {"sub": "difference", "mul": "product", "div": "quotient", "exp": "exponential"}
_ROLES |= dict.fromkeys(("add", "reduce_sum"), "sum")
_RESHAPING = ("reshape", "broadcast_in_dim", "convert_element_type", "squeeze")

NAMED = Primitive("mpiad_named")
NAMED.def_abstract_eval(lambda x, **params: x)
NAMED.def_impl(lambda x, **params: x)
compat.set_jvp(
    NAMED, lambda xs, dots, **params: (NAMED.bind(*xs, **params), NAMED.bind(*dots, **params))
)
compat.set_transposition(
    NAMED,
    lambda bar, x, name, kind: [
        NAMED.bind(compat.instantiated(bar), name=name and f"{name}_bar", kind=kind)
    ],
)

_Names = dict[tuple[Var, Calls], str]  # What a variable is called in the calls that see it.


def number_of(eqn: JaxprEqn) -> int | None:
    """The number of the marked equation that this equation computes, recomputes or reverses."""
    numbers = _NUMBER.findall(str(eqn.source_info.name_stack))
    return int(numbers[-1]) if numbers else None


class Marked:
    """The marked `program`, and what each number in it stands for."""

    def __init__(
        self,
        program: Program,
        names: Sequence[str],
        sites_of: Callable[[Sequence[JaxprEqn], Calls], Sequence[Site | None]],
        kept: Sequence[str],
        stopped: Container[int] = (),
    ) -> None:
        """Mark a program, whose leading inputs have these `names`.

        `sites_of` gives the sites of a jaxpr's equations, given the calls that the jaxpr is in.
        JAX's calls are inlined, except those of the functions named in `kept`. The MPI calls with
        the numbers `stopped` take their data as passive.
        """
        self.places: list[UserStatement | None] = []  # By number.
        self.calls: list[Calls] = []  # By number.
        self.messages: set[int] = set()  # The numbers of MPI calls.
        self._sites_of, self._kept, self._stopped = sites_of, kept, stopped
        shapes = map(compat.shape_of, program.in_avals)
        self.program, _ = compat.trace(lambda *args: self._run(program, args, names), *shapes)

    @contextmanager
    def numbered(self, here: UserStatement | None, calls: Calls) -> Iterator[None]:
        """Give a new number to the equations that are traced in the block."""
        self.places.append(here)
        self.calls.append(calls)
        with jax.named_scope(f"@{len(self.places) - 1}@"):
            yield

    def _run(
        self,
        program: Program,
        args: Sequence[Array],
        names: Sequence[str] = (),
        outer: UserStatement | None = None,
        base: Calls = (),
    ) -> list[Array]:
        """Apply a program to traced values. `outer` is the statement that does so, in `base`."""
        jaxpr = program.jaxpr
        # The equations of JAX's own function have the lines of the first call that traced it.
        is_opaque = compat.is_of_jax(program)
        sites = [None] * len(jaxpr.eqns) if is_opaque else self._sites_of(jaxpr.eqns, base)
        stacks = _stacks(sites, base)
        places = [
            place(site)._replace(calls=calls) if site and not _is_control(eqn) else outer
            for eqn, site, calls in zip(jaxpr.eqns, sites, stacks)
        ]
        known = _names(program, [found if found != outer else None for found in places])
        known |= {(variable, base): name for variable, name in zip(jaxpr.invars, names) if name}
        values = _SeenValues(self, Values.entering(program, args), known, base)
        values.count_results(program, stacks)
        values.find_aliases(program, stacks)
        values.define(jaxpr.invars, base)
        for eqn, here, calls in zip(jaxpr.eqns, places, stacks):
            operands = [values.read(atom, calls) for atom in eqn.invars]
            outside = [values.name(atom, calls) for atom in eqn.invars]
            values.made.write(eqn.outvars, self._equation(eqn, operands, outside, here, calls))
            values.define(eqn.outvars, calls, _ROLES.get(eqn.primitive.name, ""))
        return [values.seen(atom, base) for atom in jaxpr.outvars]

    def _equation(
        self,
        eqn: JaxprEqn,
        operands: list[Array],
        names: list[str],
        here: UserStatement | None,
        calls: Calls,
    ) -> Sequence[Array]:
        def run(program: Program, args: Sequence[Array], names: Sequence[str] = ()) -> list[Array]:
            return self._run(program, args, names, here, calls)

        match compat.structure(eqn):
            case PlainCall(body) if eqn.params.get("name") not in self._kept:
                return run(body, operands)
            case Cond(branches):
                cases = [partial(run, branch, operands[1:], names[1:]) for branch in branches]
                with self.numbered(None, calls):
                    return list(lax.switch(operands[0], cases))
            case Scan() as scan:
                consts, initial, xs = scan.split(operands)

                def step(carries: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
                    results = run(scan.body, consts + carries + x, names[: scan.consts])
                    return results[: scan.carries], results[scan.carries :]

                with self.numbered(None, calls):
                    final, ys = lax.scan(step, initial, xs, scan.length, scan.reverse)
                return final + ys
            case While(test, first, loop) if not test.out_avals[0].shape:
                # A loop whose test gives an array is under jax.vmap, and stays one equation.
                consts, initial, _ = loop.split(operands[first:])
                const_names = names[first : first + loop.consts]
                with self.numbered(None, calls):
                    return lax.while_loop(
                        lambda carries: run(test, operands[:first] + carries)[0],
                        lambda carries: run(loop.body, consts + carries, const_names),
                        initial,
                    )
        if eqn.primitive in RULES:
            self.messages.add(len(self.places))
        is_stopped = len(self.places) in self._stopped
        with self.numbered(here, calls), eqn.ctx.manager:
            if is_stopped:
                operands = list(map(lax.stop_gradient, operands))
            return compat.bind(eqn, operands)


class _SeenValues:
    """The traced values of one program, each as the calls that read it see it."""

    def __init__(self, marked: Marked, made: Values, names: _Names, base: Calls) -> None:
        self.made = made
        self._marked, self._names, self._base = marked, names, base
        self._homes: dict[Var, Calls] = {}
        self._seen: dict[tuple[Var, Calls], Array] = {}
        self._results = Counter[Calls]()  # How many values leave each call.
        # For an argument that a call is given several times, the parameter of each read to come.
        self._aliases: dict[tuple[Var, Calls], list[str]] = {}

    def count_results(self, program: Program, stacks: Sequence[Calls]) -> None:
        jaxpr = program.jaxpr
        homes = {x: calls for eqn, calls in zip(jaxpr.eqns, stacks) for x in eqn.outvars}
        reads = [(atom, calls) for eqn, calls in zip(jaxpr.eqns, stacks) for atom in eqn.invars]
        reads += [(atom, self._base) for atom in jaxpr.outvars]
        leaving = {
            (atom, homes[atom][: depth + 1])
            for atom, calls in reads
            if _may_cross(atom) and atom in homes
            for depth in range(len(shared_calls(homes[atom], calls)), len(homes[atom]))
        }
        self._results.update(calls for _, calls in leaving)

    def find_aliases(self, program: Program, stacks: Sequence[Calls]) -> None:
        """Find the calls like `dot(r, r)`, which should share the function of `dot(p, q)`.

        That takes one argument which is read once for each of its parameters.
        """
        eqns = list(zip(program.jaxpr.eqns, stacks))
        homes = {x: calls for eqn, calls in eqns for x in eqn.outvars}
        reads: dict[Calls, Counter[Var]] = {}
        for eqn, calls in eqns:
            for atom in eqn.invars:
                if isinstance(atom, Var) and homes.get(atom, self._base)[: len(calls)] != calls:
                    reads.setdefault(calls, Counter())[atom] += _may_cross(atom)
        for calls, counts in reads.items():
            names = repeated_parameters(calls[-1])
            found = [atom for atom, count in counts.items() if names and count == len(names)]
            if len(found) == 1:
                self._aliases[found[0], calls] = names

    def read(self, atom: Var | Literal, calls: Calls) -> Array:
        """The value for one of its reads by an equation in these calls."""
        names = self._aliases.get((atom, calls)) if isinstance(atom, Var) else None
        if not names:
            return self.seen(atom, calls)
        name, value = names.pop(0), self.seen(atom, calls[:-1])
        with self._marked.numbered(place(calls[-1].caller)._replace(calls=calls[:-1]), calls[:-1]):
            value = NAMED.bind(value, name="", kind="alias") if names else value
            value = NAMED.bind(value, name="", kind="border")
        return NAMED.bind(value, name=name, kind="name")

    def define(self, variables: Sequence[Var], calls: Calls, role: str = "") -> None:
        """Name the variables that have just been made in these calls."""
        for variable in variables:
            self._homes[variable] = calls
            name = self.name(variable, calls)
            if name or (role and _may_cross(variable)):
                kind = "name" if name else "role"
                named = NAMED.bind(*self.made.read([variable]), name=name or role, kind=kind)
                self.made.write([variable], [named])

    def name(self, atom: Var | Literal, calls: Calls) -> str:
        return "" if isinstance(atom, Literal) else self._names.get((atom, calls), "")

    def seen(self, atom: Var | Literal, calls: Calls) -> Array:
        """The value after all borders between the calls that made it and these."""
        home = self._homes.get(atom, self._base) if isinstance(atom, Var) else calls
        if home == calls or not isinstance(atom, Var):
            return self.made.read([atom])[0]
        if not _may_cross(atom):
            (value,) = self.made.read([atom])
            name = self.name(atom, calls)
            return NAMED.bind(value, name=name, kind="name") if name else value
        if (atom, calls) not in self._seen:
            is_leaving = home[: len(calls)] == calls
            inner = home[: len(calls) + 1] if is_leaving else calls
            value = self.seen(atom, inner if is_leaving else calls[:-1])
            name = self._name_outside(atom, inner) if is_leaving else self._name_inside(atom, inner)
            self._names[atom, calls] = name
            with self._marked.numbered(
                place(inner[-1].caller)._replace(calls=inner[:-1]), inner[:-1]
            ):
                value = NAMED.bind(value, name="", kind="border")
            if name:
                value = NAMED.bind(value, name=name, kind="name")
            self._seen[atom, calls] = value
        return self._seen[atom, calls]

    def _name_inside(self, argument: Var, calls: Calls) -> str:
        """The function's name for a value that enters the last of these calls."""
        outside = self.name(argument, calls[:-1])
        return parameter_names(calls[-1]).get(outside) or self.name(argument, calls) or outside

    def _name_outside(self, result: Var, calls: Calls) -> str:
        """The caller's name for a value that leaves the last of these calls."""
        call = calls[-1]
        inside = self.name(result, calls)
        passed = {own: given for given, own in parameter_names(call).items()}
        assigned = result_name(call) if self._results[calls] == 1 else ""
        known = assigned or self.name(result, calls[:-1]) or passed.get(inside, inside)
        return known or f"{call.function.strip('_')}_result"


def _may_cross(atom: Var | Literal) -> bool:
    """Whether the value gets borders. Integers must stay plain to see, as peers and positions."""
    return isinstance(atom, Var) and is_differentiable(getattr(atom.aval, "dtype", np.dtype(int)))


def _stacks(sites: Sequence[Site | None], base: Calls) -> list[Calls]:
    """The calls that each equation is in. One whose site does not say is in those of the last."""
    stacks: list[Calls] = []
    for site in sites:
        if isinstance(site, SiteInCall) and site.calls[: len(base)] == base:
            stacks.append(site.calls)
        else:
            stacks.append(stacks[-1] if site and stacks else base)
    return stacks


def _is_control(eqn: JaxprEqn) -> bool:
    """Whether the equation is a loop or a branch, and so belongs to no one statement.

    What is in it has lines of its own, and the sums that its reverse adds have none.
    """
    return isinstance(compat.structure(eqn), Scan | While | Cond)


def _names(program: Program, places: Sequence[UserStatement | None]) -> _Names:
    """A value is named by the statement that makes it, or else by one that uses it."""
    jaxpr = program.jaxpr
    names: _Names = {}
    last_use = {
        atom: n
        for n, eqn in enumerate(jaxpr.eqns)
        for atom in eqn.invars
        if not isinstance(atom, Literal)
    }
    last_use |= {atom: len(places) for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    readers: dict[Var, set[Site | None]] = {}
    for atoms, here in (*zip((eqn.invars for eqn in jaxpr.eqns), places), (jaxpr.outvars, None)):
        for atom in (atom for atom in atoms if isinstance(atom, Var)):
            readers.setdefault(atom, set()).add(here.site if here else None)
    # The values that a statement may read by name, each also under its reshaped forms.
    inputs = {variable: variable for variable in jaxpr.invars}
    for here, group in itertools.groupby(range(len(places)), places.__getitem__):
        numbers = list(group)
        eqns = [jaxpr.eqns[n] for n in numbers]
        if here is None:
            continue
        results = [v for eqn in eqns for v in eqn.outvars if last_use.get(v, -1) > numbers[-1]]
        # The statement may only be pausing for a call, with parts of its expression in hand.
        following = places[numbers[-1] + 1] if numbers[-1] + 1 < len(places) else None
        inner = following.calls[len(here.calls) :] if following else ()
        is_calling = bool(inner) and place(inner[0].caller).site == here.site
        is_paused = is_calling and all(readers[x] == {here.site} for x in results)
        if len(targets := here.targets()) == len(results) and not is_paused:
            names |= {(x, here.calls): target for x, target in zip(results, targets) if target}
        for eqn in eqns:
            for position, atom in enumerate(eqn.invars):
                if isinstance(atom, Literal) or atom not in inputs:
                    continue
                if eqn.primitive.name in _RESHAPING:
                    inputs[eqn.outvars[0]] = inputs[atom]
                elif name := here.operand(eqn.primitive.name, position):
                    names.setdefault((inputs[atom], here.calls), name)
        inputs |= {variable: variable for variable in results}
    # An array keeps its name when a part of it is written.
    for eqn, here in zip(jaxpr.eqns, places):
        is_update = eqn.primitive.name.startswith(("dynamic_update_slice", "scatter"))
        if not is_update or not here or isinstance(eqn.invars[0], Literal):
            continue
        name = names.get((eqn.invars[0], here.calls), "")
        if name and names.get((eqn.outvars[0], here.calls)) in (None, here.result):
            names[eqn.outvars[0], here.calls] = name
    return names
