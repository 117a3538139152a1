"""A copy of a program whose statements are numbered and whose variables are named.

Both survive the transformer. A number travels in each equation's name stack. A name is an identity
primitive, whose transpose names the cotangent.
"""

import itertools
import re
from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from mpiad import compat
from mpiad.compat import Cond, PlainCall, Program, Scan, While
from mpiad.errors import Site
from mpiad.printer.places import UserStatement, place
from mpiad.rules import RULES
from mpiad.transform.plan import Values
from mpiad.typing import Array

_NUMBER = re.compile(r"@(\d+)@")
_RESHAPING = ("reshape", "broadcast_in_dim", "convert_element_type", "squeeze")

NAMED = Primitive("mpiad_named")
NAMED.def_abstract_eval(lambda x, name: x)
NAMED.def_impl(lambda x, name: x)
compat.set_jvp(
    NAMED, lambda xs, dots, name: (NAMED.bind(*xs, name=name), NAMED.bind(*dots, name=name))
)
compat.set_transposition(
    NAMED, lambda bar, x, name: [NAMED.bind(compat.instantiated(bar), name=f"{name}_bar")]
)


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
        site_of: Callable[[JaxprEqn], Site | None],
        kept: Sequence[str],
    ) -> None:
        """Mark a program, whose leading inputs have these `names`.

        Calls are inlined, except those of the functions named in `kept`.
        """
        self.places: list[UserStatement | None] = []  # By number.
        self.messages: set[int] = set()  # The numbers of MPI calls.
        self._site_of, self._kept = site_of, kept
        shapes = map(compat.shape_of, program.in_avals)
        self.program, _ = compat.trace(lambda *args: self._run(program, args, names), *shapes)

    def _run(
        self,
        program: Program,
        args: Sequence[Array],
        names: Sequence[str] = (),
        outer: UserStatement | None = None,
    ) -> list[Array]:
        """Apply a program to traced values. `outer` is the statement that calls it."""
        jaxpr = program.jaxpr
        values = Values.entering(program, args)
        # The equations of JAX's own function have the lines of the first call that traced it.
        is_opaque = compat.is_of_jax(program)
        sites = [
            None if is_opaque or _is_control(eqn) else self._site_of(eqn) for eqn in jaxpr.eqns
        ]
        places = [place(site) if site else outer for site in sites]
        known = _names(program, [found if found != outer else None for found in places])
        known |= {variable: name for variable, name in zip(jaxpr.invars, names) if name}

        def name(variables: Sequence[Var]) -> None:
            for variable in filter(known.get, variables):
                named = NAMED.bind(*values.read([variable]), name=known[variable])
                values.write([variable], [named])

        name(jaxpr.invars)
        for eqn, here in zip(jaxpr.eqns, places):
            outside = [
                "" if isinstance(atom, Literal) else known.get(atom, "") for atom in eqn.invars
            ]
            values.write(eqn.outvars, self._equation(eqn, values.read(eqn.invars), outside, here))
            name(eqn.outvars)
        return values.read(jaxpr.outvars)

    def _equation(
        self, eqn: JaxprEqn, operands: list[Array], names: list[str], here: UserStatement | None
    ) -> Sequence[Array]:
        def run(program: Program, args: Sequence[Array], names: Sequence[str] = ()) -> list[Array]:
            return self._run(program, args, names, here)

        match compat.structure(eqn):
            case PlainCall(body) if eqn.params.get("name") not in self._kept:
                return run(body, operands)
            case Cond(branches):
                return lax.switch(
                    operands[0],
                    [lambda b=branch: run(b, operands[1:], names[1:]) for branch in branches],
                )
            case Scan() as scan:
                consts, initial, xs = scan.split(operands)

                def step(carries: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
                    results = run(scan.body, consts + carries + x, names[: scan.consts])
                    return results[: scan.carries], results[scan.carries :]

                final, ys = lax.scan(step, initial, xs, scan.length, scan.reverse)
                return final + ys
            case While(test, first, loop) if not test.out_avals[0].shape:
                # A loop whose test gives an array is under jax.vmap, and stays one equation.
                consts, initial, _ = loop.split(operands[first:])
                return lax.while_loop(
                    lambda carries: run(test, operands[:first] + carries)[0],
                    lambda carries: run(
                        loop.body, consts + carries, names[first : first + loop.consts]
                    ),
                    initial,
                )
        if eqn.primitive in RULES:
            self.messages.add(len(self.places))
        self.places.append(here)
        with jax.named_scope(f"@{len(self.places) - 1}@"), eqn.ctx.manager:
            return compat.bind(eqn, operands)


def _is_control(eqn: JaxprEqn) -> bool:
    """Whether the equation is a loop or a branch, and so belongs to no one statement.

    What is in it has lines of its own, and the sums that its reverse adds have none.
    """
    return isinstance(compat.structure(eqn), Scan | While | Cond)


def _names(program: Program, places: Sequence[UserStatement | None]) -> dict[Var, str]:
    """A value is named by the statement that makes it, or else by one that uses it."""
    jaxpr = program.jaxpr
    names: dict[Var, str] = {}
    last_use = {
        atom: n
        for n, eqn in enumerate(jaxpr.eqns)
        for atom in eqn.invars
        if not isinstance(atom, Literal)
    }
    last_use |= {atom: len(places) for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    # The values that a statement may read by name, each also under its reshaped forms.
    inputs = {variable: variable for variable in jaxpr.invars}
    for here, group in itertools.groupby(range(len(places)), places.__getitem__):
        numbers = list(group)
        eqns = [jaxpr.eqns[n] for n in numbers]
        if here is None:
            continue
        results = [v for eqn in eqns for v in eqn.outvars if last_use.get(v, -1) > numbers[-1]]
        if len(targets := here.targets()) == len(results):
            names |= {variable: target for variable, target in zip(results, targets) if target}
        for eqn in eqns:
            for position, atom in enumerate(eqn.invars):
                if isinstance(atom, Literal) or atom not in inputs:
                    continue
                if eqn.primitive.name in _RESHAPING:
                    inputs[eqn.outvars[0]] = inputs[atom]
                elif name := here.operand(eqn.primitive.name, position):
                    names.setdefault(inputs[atom], name)
        inputs |= {variable: variable for variable in results if len(targets) != 1}
    # An array keeps its name when a part of it is written.
    for eqn, here in zip(jaxpr.eqns, places):
        is_update = eqn.primitive.name.startswith(("dynamic_update_slice", "scatter"))
        if not is_update or isinstance(eqn.invars[0], Literal):
            continue
        name = names.get(eqn.invars[0], "")
        if name and names.get(eqn.outvars[0]) in (None, here and here.function):
            names[eqn.outvars[0]] = name
    return names
