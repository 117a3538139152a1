"""A whole script in the place of a function, with its variables as the arguments and the result."""

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
from jax.typing import ArrayLike

from mpiad import capture
from mpiad.capture import Recorder
from mpiad.errors import Error, Site, WrongCall, located
from mpiad.gradient import agreement
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.seeding import NUMBERS, Seeder
from mpiad.gradient.structure import Structure
from mpiad.runtime.group import Group
from mpiad.runtime.startup import kept_running
from mpiad.scripts import (
    RESULT_HOOK,
    VARIABLE_HOOK,
    Reference,
    Script,
    ScriptResult,
    ScriptVariable,
    near_matches,
    with_hooks,
)

_A_NUMBER = "a number"


class ScriptInvocation(Invocation):
    """A run of a script, in which each `--wrt` variable is seeded just after its line.

    The leaves are known only once the script has run. A rank that skips a variable's line has none
    for that variable.
    """

    def __init__(
        self,
        script: Script,
        result: ScriptResult,
        variables: Sequence[ScriptVariable],
        replicated: Sequence[Reference],
    ) -> None:
        super().__init__(exec, (), {}, (), False, [], [], [], [], Structure((), ()))
        self.script = script
        self.result = result.name
        self.variables = variables
        # The top-level variables at the script's end, and those of the result's function at its.
        self.namespace: dict[str, object] = {}
        self.fixed_integers: list[str] = []  # Those among the variables' parts, by name.
        self._result = result
        self._replicated = replicated
        self._found: set[Reference] = set()  # Those of `replicated` that have a leaf on this rank.
        self._calls = 0  # Of the result's function.
        self._shifts: dict[str, ArrayLike] = {}
        edit = partial(with_hooks, variables=variables, result=result)
        codes = capture.module_code(script.path, script.source, edit)
        if codes is None:
            raise Error(
                f"mpiad cannot instrument {script.name}: an expression in it nests too deeply. "
                "Split it up."
            )
        self._codes = codes

    def moved(self, shifts: Sequence[ArrayLike]) -> Invocation:
        twin = copy.copy(self)
        twin._shifts = dict(zip(self.names, shifts))
        return twin

    def spared(self) -> Invocation:
        return self

    def run(self, recorder: Recorder | None) -> object:
        seeder = Seeder(self.script.path, recorder, self._shifts)
        endings: list[dict[str, object]] = []  # Of each call of the result's function.

        def reach(numbers: list[int], root: object) -> object:
            return seeder.seed([self.variables[number] for number in numbers], root)

        with (
            recorder.watching() if recorder else nullcontext(),
            _as_a_new_process(),
            self.script.as_main() as main,
        ):
            namespace = vars(main)
            namespace[VARIABLE_HOOK] = reach
            namespace[RESULT_HOOK] = lambda variables: endings.append(dict(variables))
            try:
                with capture.script_with_result(self.script.path, self._result.qualified):
                    exec(self._codes.instrumented if recorder else self._codes.plain, namespace)
            except (TypeError, IndexError) as error:
                for name in seeder.integers:
                    error.add_note(
                        f"--wrt has made the integer {name} a float. "
                        "A count or an index has no derivative."
                    )
                raise
        self._calls = len(endings)
        self.namespace = dict(namespace)
        if self._result.scope:
            self.namespace.pop(self.result, None)
            self.namespace.update(*endings[-1:])
        self._take_leaves(seeder)
        return self.namespace.get(self.result)

    def _take_leaves(self, seeder: Seeder) -> None:
        self.fixed_integers = seeder.fixed
        self.leaves = [leaf.value for leaf in seeder.leaves]
        self.names = [leaf.name for leaf in seeder.leaves]
        self.groups = [leaf.label for leaf in seeder.leaves]
        holders = [{r for r in self._replicated if r.holds(x.reference)} for x in seeder.leaves]
        self.is_replicated = list(map(bool, holders))
        self._found = set().union(*holders)
        self.structure = Structure(self.leaves, range(len(self.leaves)))

    def check_after_run(self, group: Group) -> None:
        self._check_variables(group)
        self._check_result(group)
        leaves = zip(self.names, self.leaves, self.is_replicated)
        agreement.check_replicated(group, {name: leaf for name, leaf, shared in leaves if shared})

    def _check_variables(self, group: Group) -> None:
        labels, found = zip(*group.gather((self.groups, self._found)))
        for variable in self.variables:
            if not any(variable.label in theirs for theirs in labels):
                problem = f"No rank ran this line, or {variable.name} holds no floats after it."
                site = Site(self.script.path, variable.line)
                raise WrongCall(located(f"{problem} Name another line.", site))
        for reference in self._replicated:
            if not any(reference in theirs for theirs in found):
                name = reference.root + "".join(map(str, reference.steps))
                near = near_matches(name, self.names)
                raise WrongCall(f"--replicated {name}: the variable has no floats there. {near}")

    def _check_result(self, group: Group) -> None:
        name, _, function = self._result
        mine = self._calls, name in self.namespace, _kind(self.namespace.get(name))
        calls, has_result, kinds = zip(*group.gather(mine))
        if max(calls) > 1:
            raise WrongCall(
                f"--of {name}: {function} runs {max(calls)} times, and has a {name} each time. "
                "Name a variable of its caller."
            )
        if not any(has_result):
            numeric = (*NUMBERS, np.ndarray)
            names = [key for key, value in self.namespace.items() if isinstance(value, numeric)]
            near = near_matches(name, names)
            raise WrongCall(
                f"No rank has a {name} when {function or self.script.name} ends. {near}"
            )
        if any(kinds) and _A_NUMBER not in kinds:
            raise WrongCall(
                f"--of {name}: that is {next(filter(None, kinds))} "
                f"when {function or 'the script'} ends, and a gradient is that of one number.\n"
                "Name a number, or add a line that makes one, such as a sum of squares."
            )


def _kind(result: object) -> str:
    """What a result is, in words, or the empty string on a rank that has none."""
    if isinstance(result, np.ndarray) and result.size != 1:
        return f"an array of shape {result.shape}"
    if isinstance(result, str | list | tuple | dict):
        return f"a {type(result).__name__}"
    return "" if result is None else _A_NUMBER


@contextmanager
def _as_a_new_process() -> Iterator[None]:
    """Have the user's modules loaded anew for each run."""
    modules = set(sys.modules)
    try:
        with kept_running():
            yield
    finally:
        for name in set(sys.modules) - modules:
            path = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if path.endswith(".py") and not capture.is_library(path):
                del sys.modules[name]
