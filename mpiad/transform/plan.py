"""A jaxpr cut into the steps that the forward and the backward sweep both follow.

Every equation is either taped or local:

- A *taped* equation leaves an entry in the residuals, and `backward` has a rule for it. These are
  the MPI calls and other effects, the calls, loops and branches that have one inside, and the loops
  that JAX would reverse badly or not at all. Each body or branch has a plan of its own.
- Consecutive other equations are one `LocalWork`. Nothing of it is kept: the backward sweep
  computes it again under `jax.vjp`.

Invariants:

- Every MPI call is taped, at whatever depth, so none is repeated, dropped or seen by `jax.vjp`.
  Communication inside a construct that cannot be taped is an error.
- The residuals have one entry for each taped step, in order. Both sweeps rely on that, and so must
  follow the same plan.
- Activity holds for all iterations of a loop, so one plan serves them all.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from mpiad import compat
from mpiad.compat import Program, Scan
from mpiad.errors import Error, located
from mpiad.rules import RULES
from mpiad.transform.analysis.activity import ACTIVITY
from mpiad.transform.analysis.dataflow import Atom, Derivative, equations
from mpiad.transform.loop_totals import has_long_scan
from mpiad.typing import Array

_CONSTRUCTS = dict.fromkeys(
    ("custom_jvp_call", "call_hi_primitive"), "a jax.custom_jvp function or lax.custom_root"
)


class Care(Enum):
    """How a derivative treats kinks and infinite slopes.

    `special/kinks.py` and `special/singularities.py` carry it out.
    """

    # JAX's conventions at kinks. A zero cotangent wins over the infinite slope of a root or a
    # quotient.
    PLAIN = auto()
    GUARDED = auto()  # A zero cotangent wins over any infinity, at a cost.
    # Nothing wins: the derivative is NaN if it has met a kink or a zero times an infinity.
    WATCHFUL = auto()
    # As GUARDED, and a root of zero has no slope. It is for arguments that were moved off any tie.
    PINNED = auto()
    # As PINNED, with exaggerated rounding errors. A chain runs its shaken twin for it.
    SHAKEN = auto()
    # As PINNED, of a traced program without its `stop_gradient`. A chain has a twin for that too.
    RELEASED = auto()

    @property
    def guards_all(self) -> bool:
        return self in (Care.GUARDED, Care.PINNED)


@dataclass
class LocalWork:
    """Consecutive equations without effects, which the backward sweep computes again."""

    eqns: list[JaxprEqn] = field(default_factory=list)


class Values:
    """The values of one jaxpr's variables."""

    def __init__(self, known: Iterable[tuple[Var, Array]]) -> None:
        self._values = dict(known)

    @staticmethod
    def entering(program: Program, args: Sequence[Array]) -> "Values":
        variables = *program.jaxpr.constvars, *program.jaxpr.invars
        return Values(zip(variables, (*program.consts, *args)))

    def read(self, atoms: Iterable[Atom]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else self._values[atom] for atom in atoms]

    def write(self, variables: Iterable[Var], values: Iterable[Array]) -> None:
        self._values.update(zip(variables, values))

    def run(self, work: LocalWork) -> None:
        for eqn in work.eqns:
            with compat.origin(eqn):
                self.write(eqn.outvars, compat.bind(eqn, self.read(eqn.invars)))


def exactly(
    wanted: Sequence[bool], derivatives: Sequence[Derivative], primals: Sequence[Array]
) -> list[Any]:
    """The derivatives with an array in each wanted place, if only of zeros, and None elsewhere.

    All iterations of a loop, and all branches, must return derivatives in the same places.
    """

    def filled(given: Derivative, primal: Array) -> Array:
        return jnp.zeros(jnp.shape(primal), jax.typeof(primal).dtype) if given is None else given

    return [
        filled(given, primal) if is_wanted else None
        for is_wanted, given, primal in zip(wanted, derivatives, primals)
    ]


def _has(kind: type, eqn: JaxprEqn) -> bool:
    """Whether the equation is this kind of structure, or has one inside at any depth."""
    structure = compat.structure(eqn)
    if structure is None:
        return False
    inner = (found for program in compat.sub_programs(eqn) for found in program.jaxpr.eqns)
    return isinstance(structure, kind) or any(_has(kind, found) for found in inner)


def _programs_of(eqn: JaxprEqn) -> list[Program]:
    """The programs inside an equation.

    JAX's high-level primitives have none until they are expanded, which is done only if they have
    an ordered effect.
    """
    expanded = compat.inlined(eqn) if compat.ORDERED in eqn.effects else None
    return list(compat.sub_programs(eqn)) or ([expanded[0]] if expanded else [])


class Plan:
    """The steps of one jaxpr: local work, and the taped equations in between.

    With `levels` of one or more every loop is taped, and with more than one the long ones are
    checkpointed. `in_loop` says whether the jaxpr is inside a loop, and `depth` counts the while
    loops around it. In a plan that `is_printed`, a while loop keeps every iteration.
    """

    def __init__(
        self,
        program: Program,
        active_inputs: Sequence[bool],
        care: Care,
        levels: int = 0,
        in_loop: bool = False,
        depth: int = 0,
        is_printed: bool = False,
    ) -> None:
        self.program = program
        self.care = care
        self.levels = levels
        self.in_loop = in_loop
        self.depth = depth
        self.is_printed = is_printed
        self.is_active = ACTIVITY.variables(program, active_inputs)
        self.steps: list[LocalWork | JaxprEqn] = []
        self._inner: dict[int, list[Plan]] = {}
        for eqn in program.jaxpr.eqns:
            if self._is_taped(eqn):
                self.steps.append(eqn)
                self._inner[id(eqn)] = self._plan_inside(eqn)
            elif self.steps and isinstance(last := self.steps[-1], LocalWork):
                last.eqns.append(eqn)
            else:
                self.steps.append(LocalWork([eqn]))

    def inside(self, eqn: JaxprEqn) -> list["Plan"]:
        """The plans of a taped equation's body or branches."""
        return self._inner[id(eqn)]

    def _is_taped(self, eqn: JaxprEqn) -> bool:
        structure = compat.structure(eqn)
        if structure is None and (inner := _programs_of(eqn)):
            self._refuse_communication(eqn, inner)
            # A print inside a function with its own derivative is repeated, because only JAX can
            # apply that rule.
            return bool(eqn.effects) and not any(map(self.is_active, eqn.outvars))
        if (
            structure is not None
            and any(map(self.is_active, eqn.outvars))
            and _has(compat.While, eqn)
        ):
            return True  # JAX cannot reverse one.
        # Under `jax.vjp` a loop or a branch would be out of reach of the guards against infinities.
        if isinstance(structure, Scan | compat.Cond) and self.care.guards_all:
            return True
        if isinstance(structure, Scan) and not self.in_loop:
            return True
        if (self.levels or self.is_printed) and _has(Scan, eqn):
            return True
        if has_long_scan(eqn):
            return True
        # A `custom_vjp` call has no effect if only its rule communicates.
        return bool(eqn.effects) or _has(compat.CustomVjp, eqn)

    def _plan_inside(self, eqn: JaxprEqn) -> list["Plan"]:
        active = list(map(self.is_active, eqn.invars))

        def plan(program: Program, inputs: Sequence[bool], in_loop: bool = self.in_loop) -> Plan:
            depth = self.depth + (eqn.primitive.name == "while")
            return Plan(program, inputs, self.care, self.levels, in_loop, depth, self.is_printed)

        match compat.structure(eqn):
            case compat.PlainCall(body):
                return [plan(body, active)]
            case compat.Cond(branches):
                return [plan(branch, active[1:]) for branch in branches]
            case Scan() as scan:
                return [plan(scan.body, ACTIVITY.loop_inputs(scan, active), in_loop=True)]
            case compat.While(test, consts, loop):
                inputs = ACTIVITY.loop_inputs(loop, active[consts:])
                tested = active[:consts] + loop.split(inputs)[1]
                return [plan(test, tested, in_loop=True), plan(loop.body, inputs, in_loop=True)]
            case compat.LinearSolve() as solve:
                inputs = solve.operator_inputs(active, [True] * len(solve.rhs))
                return [plan(solve.system.operator, inputs)]
        has_refs = any(hasattr(atom.aval, "inner_aval") for atom in (*eqn.invars, *eqn.outvars))
        if has_refs and any(active):
            text = "mpiad cannot follow active data through a jax.Ref. Use ordinary arrays."
            raise Error(located(text))
        return []

    @staticmethod
    def _refuse_communication(eqn: JaxprEqn, inner: list[Program]) -> None:
        for call in itertools.chain.from_iterable(map(equations, inner)):
            if call.primitive in RULES:
                construct = _CONSTRUCTS.get(eqn.primitive.name, eqn.primitive.name)
                text = (
                    f"mpiad cannot differentiate communication inside {construct}.\n"
                    "Move it out, or use jax.custom_vjp."
                )
                raise Error(located(text, call.params["site"]))
