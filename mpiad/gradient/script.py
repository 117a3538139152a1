"""A whole script in the place of a function, with its variables as the arguments and the result."""

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from mpiad import capture as recording
from mpiad.capture import Recorder
from mpiad.errors import Error, Site, WrongCall, located
from mpiad.gradient import agreement
from mpiad.gradient.arguments import Invocation, shifted
from mpiad.gradient.structure import Structure
from mpiad.runtime.group import Group
from mpiad.runtime.startup import kept_running
from mpiad.scripts import HOOK, Script, Variable, near_matches, with_hooks

_NUMBERS = (float, complex, np.float16, np.float32, np.float64, np.complex64, np.complex128)
_A_NUMBER = "a number"


class ScriptInvocation(Invocation):
    """A run of a script, in which each `--wrt` variable is seeded just after its line.

    The leaves are known only once the script has run. A rank that skips a variable's line has none
    for that variable.
    """

    def __init__(
        self, script: Script, result: str, variables: Sequence[Variable], replicated: Sequence[str]
    ) -> None:
        super().__init__(exec, (), {}, (), False, [], [], [], [], Structure((), ()))
        self.script, self.result, self.variables, self._replicated = (
            script,
            result,
            variables,
            replicated,
        )
        self.namespace: dict[str, Any] = {}  # The script's, as it stood at its end.
        self._shifts: dict[str, Any] = {}
        self._integers: list[str] = []  # The variables that have been made floats.
        codes = recording.module_code(
            script.path, script.source, partial(with_hooks, variables=variables)
        )
        if codes is None:
            raise Error(
                f"mpiad cannot instrument {script.name}: an expression in it nests too deeply."
                " Split it up."
            )
        self._codes = codes

    def moved(self, shifts: Sequence[Any]) -> Invocation:
        twin = copy.copy(self)
        twin._shifts = dict(zip(self.names, shifts))
        return twin

    def spared(self) -> Invocation:
        return self

    def run(self, recorder: Recorder | None) -> Any:
        self.leaves, self.names, self.is_replicated, self.groups, self._integers = (
            [],
            [],
            [],
            [],
            [],
        )
        with (
            recorder.watching() if recorder else nullcontext(),
            _as_a_new_process(),
            self.script.as_main() as main,
        ):
            namespace = vars(main)
            namespace[HOOK] = lambda number: self._reach(
                self.variables[number], namespace, recorder
            )
            try:
                with recording.script_with_result(self.script.path, self.result):
                    exec(self._codes[recorder is not None], namespace)
            except (TypeError, IndexError) as error:
                for name in self._integers:
                    error.add_note(
                        f"--wrt has made the integer {name} a float. A count or an index has no"
                        " derivative."
                    )
                raise
        self.namespace, self.structure = namespace, Structure(self.leaves, range(len(self.leaves)))
        return namespace.get(self.result)

    def check_after_run(self, group: Group) -> None:
        reports, script = group.gather((self.result in self.namespace, self.groups)), self.script
        for variable in self.variables:
            if not any(variable.label in groups for _, groups in reports):
                problem = (
                    f"No rank ran this line, or {variable.name} holds no floats after it. Name"
                    " another line."
                )
                raise WrongCall(located(problem, Site(script.path, variable.line)))
        if not any(has_result for has_result, _ in reports):
            names = [
                name
                for name, value in self.namespace.items()
                if isinstance(value, (*_NUMBERS, np.ndarray))
            ]
            raise WrongCall(
                f"No rank has a {self.result} when {script.name} ends."
                f" {near_matches(self.result, names)}"
            )
        kinds = [kind for kind in group.gather(_kind(self.namespace.get(self.result))) if kind]
        if kinds and _A_NUMBER not in kinds:
            raise WrongCall(
                f"--of {self.result}: that is {kinds[0]} when the script ends, and a gradient is"
                " that of one number.\nName a number, or add a line that makes one, such as a sum"
                " of squares."
            )
        shared = zip(self.names, self.leaves, self.is_replicated)
        agreement.check_replicated(
            group, {name: leaf for name, leaf, is_shared in shared if is_shared}
        )

    def _reach(
        self, variable: Variable, namespace: dict[str, Any], recorder: Recorder | None
    ) -> None:
        """Runs just after the variable's line."""
        site, label = Site(self.script.path, variable.line), variable.label
        if label in self.groups:
            raise WrongCall(
                located(
                    f"This line runs more than once. Use --wrt {variable.name}@LINE with another.",
                    site,
                )
            )
        try:
            flat, structure = jax.tree.flatten_with_path(namespace.get(variable.name))
        except ValueError as error:
            raise WrongCall(
                located(f"mpiad cannot take {variable.name} apart: {error}", site)
            ) from None
        is_alone, leaves = len(flat) == 1 and not flat[0][0], []
        arrays = set[int]()  # One that is held twice is one variable, under its first name.
        for path, leaf in flat:
            name = label + jax.tree_util.keystr(path)
            if is_alone and type(leaf) is int:  # As in `length = 1`.
                leaf = float(leaf)
                self._integers.append(name)
            is_array = (
                type(leaf) is np.ndarray and leaf.dtype.type in _NUMBERS and id(leaf) not in arrays
            )
            if is_array or type(leaf) in _NUMBERS:
                arrays.add(id(leaf))
                leaf = self._seeded(name, leaf, recorder)
                self.groups.append(label)
                self.is_replicated.append(variable.name in self._replicated)
            elif is_alone:
                raise WrongCall(located(_why_not(name, leaf), site))
            leaves.append(leaf)
        # Arrays are seeded where they are, so that other names for them and views of them are too.
        if any(new is not old for new, (_, old) in zip(leaves, flat)):
            namespace[variable.name] = _refilled(
                namespace[variable.name], jax.tree.unflatten(structure, leaves)
            )

    def _seeded(self, name: str, leaf: Any, recorder: Recorder | None) -> Any:
        value = shifted(leaf, self._shifts[name]) if name in self._shifts else copy.copy(leaf)
        if not isinstance(leaf, np.ndarray):
            leaf = recorder.renewed(leaf, value) if recorder else value
        elif name in self._shifts:
            leaf = leaf if leaf.flags.writeable else leaf.copy()
            leaf[...] = value
        if recorder:
            recorder.seed_in_place(leaf)
        self.leaves.append(value)
        self.names.append(name)
        return leaf


def _refilled(old: Any, new: Any) -> Any:
    """`new`, in the dicts and lists of `old`.

    The script may have other names for those, and rely on their order.
    """
    if new is old:
        return old
    if isinstance(old, dict | list):
        for key in old if isinstance(old, dict) else range(len(old)):
            old[key] = _refilled(old[key], new[key])
        return old
    return tuple.__new__(type(old), map(_refilled, old, new)) if isinstance(old, tuple) else new


def _kind(result: Any) -> str:
    """Empty for a rank that has none."""
    if isinstance(result, np.ndarray) and result.size != 1:
        return f"an array of shape {result.shape}"
    if isinstance(result, str | list | tuple | dict):
        return f"a {type(result).__name__}"
    return "" if result is None else _A_NUMBER


def _why_not(name: str, leaf: Any) -> str:
    if isinstance(leaf, jax.Array):
        return (
            f"{name} is a JAX array. Write the JAX program as a function, and pass that to"
            " mpiad.grad."
        )
    if type(leaf) is np.ndarray:
        return (
            f"{name} has dtype {leaf.dtype}, and mpiad has no derivative for that. Make it with"
            " dtype=float."
        )
    return (
        f"{name} is a {type(leaf).__name__} here. Name a float, an array of floats, or a list or"
        " dict of them."
    )


@contextmanager
def _as_a_new_process() -> Iterator[None]:
    """The user's modules are loaded anew for each run."""
    modules = set(sys.modules)
    try:
        with kept_running():
            yield
    finally:
        for name in set(sys.modules) - modules:
            path = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if path.endswith(".py") and not recording.is_library(path):
                del sys.modules[name]
