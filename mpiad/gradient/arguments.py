"""The user's options and arguments, checked and flattened."""

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Literal

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from mpiad import compat
from mpiad.capture import Recorder
from mpiad.errors import Error, located
from mpiad.gradient import containers, dialect
from mpiad.gradient.dialect import Dialect
from mpiad.gradient.replicated import Item, flags
from mpiad.gradient.structure import Structure
from mpiad.rules import is_differentiable
from mpiad.runtime.group import Group
from mpiad.runtime.startup import kept_running, memory_share
from mpiad.typing import PyTree, UserFunction

Objective = Literal["sum", "mean"] | int | None


def positions(given: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))
    except TypeError:
        raise Error(
            located(f"argnums must be an argument's position or a tuple of them, and is {given!r}.")
        ) from None


def check_objective(objective: object) -> Objective:
    if objective is None or (isinstance(objective, str) and objective in ("sum", "mean")):
        return objective  # type: ignore[return-value]
    if isinstance(objective, int | np.integer) and not isinstance(objective, bool):
        return int(objective)
    raise Error(located(f'objective must be None, "sum", "mean" or a rank, and is {objective!r}.'))


def check_memory(memory: object) -> float | None:
    if memory is None:
        return None
    if isinstance(memory, numbers.Real) and not isinstance(memory, bool) and float(memory) > 0:
        return float(memory)
    raise Error(
        located(f"memory must be a positive number of bytes, such as 400e6, and is {memory!r}.")
    )


def refuse_transformations() -> None:
    if compat.is_tracing():
        message = (
            "Under jax.jit, jax.vmap or another transformation, "
            "only grad, value_and_grad and differentiable of a\n"
            "JAX function work. Make this call outside: it is compiled already."
        )
        raise Error(located(message))


@dataclass
class Invocation:
    """A call of the user's function, with its differentiated arguments flattened into `leaves`."""

    fn: UserFunction
    args: Sequence[object]
    kwargs: dict[str, object]
    argnums: tuple[int, ...]
    has_aux: bool
    leaves: list[Any]  # Python's or NumPy's numbers, or arrays, as the caller had them.
    is_replicated: list[bool]
    names: list[str]  # Of the leaves.
    groups: list[str]  # For each leaf, the name of its whole argument.
    structure: Structure  # Of the list of differentiated arguments.
    memory: float | None = None  # The bytes that the tape may take, if the user has said.
    # What the caller passed. The leaves are snapshots, which the run cannot change.
    originals: Sequence[ArrayLike] = ()
    is_recorded: bool = False  # Whether that is settled, though it has arrays of JAX's.

    @staticmethod
    def of(
        fn: UserFunction,
        args: Sequence[object],
        kwargs: dict[str, object],
        argnums: Sequence[int],
        replicated: Sequence[Item] = (),
        has_aux: bool = False,
        memory: float | None = None,
    ) -> "Invocation":
        argnums = _normalised(argnums, len(args))
        structure = Structure(args, argnums)
        originals, paths, names = structure.leaves, structure.paths, structure.names
        is_replicated = flags(replicated, args, argnums, paths)
        groups = [f"argument {path[0]}" for path in paths]
        leaves = [np.array(x, order="K") if isinstance(x, np.ndarray) else x for x in originals]
        structure.leaves = []  # A trace keeps the structure, and must not keep the caller's arrays.
        return Invocation(
            fn,
            args,
            kwargs,
            argnums,
            has_aux,
            leaves,
            is_replicated,
            names,
            groups,
            structure,
            memory,
            originals,
        )

    @property
    def budget(self) -> float:
        """The bytes that the tape may take."""
        return self.memory or memory_share()

    @property
    def is_traced(self) -> bool:
        if self.is_recorded:
            return False
        # Other arguments may be anything, such as a dict whose keys cannot be sorted.
        return compat.is_jitted(self.fn) or any(
            map(_holds_jax_array, (*self.leaves, *self.args, self.kwargs))
        )

    def arguments(
        self,
        leaves: Sequence[ArrayLike],
        followed: Callable[[UserFunction], UserFunction] = lambda function: function,
    ) -> list[object]:
        """The positional arguments, with these leaves in the differentiated ones.

        Making them may run code of the user's, which is called through `followed`.
        """
        replaced = dict(zip(self.argnums, self.structure.arguments(leaves, followed)))
        return [replaced.get(position, arg) for position, arg in enumerate(self.args)]

    def in_its_dialect(self) -> "Invocation":
        """This call, as one to record if the function is written for NumPy."""
        if not self.is_traced:
            return self
        found = dialect.of(self.fn, [*self.args, *self.kwargs.values()], self._can_be_traced)
        return self if found is Dialect.JAX else self.to_be_recorded(found)

    def to_be_recorded(self, found: Dialect) -> "Invocation":
        """This call with NumPy's arrays for leaves. Only a mixed function gets JAX's back."""
        leaves = list(map(dialect.as_numpy, self.leaves))
        if any(isinstance(leaf, jax.Array) for leaf in leaves):  # NumPy lacks its dtype.
            return self
        structure = self.structure
        structure.for_jax = {n for n, x in enumerate(self.leaves) if isinstance(x, jax.Array)}
        if found is Dialect.MIXED:
            structure.given_as_jax = structure.for_jax
            return replace(self, leaves=leaves, is_recorded=True)
        args, kwargs = containers.mapped(dialect.as_numpy, (self.args, self.kwargs))
        structure.others = containers.mapped(dialect.as_numpy, structure.others)
        return replace(self, args=args, kwargs=kwargs, leaves=leaves, is_recorded=True)

    def _can_be_traced(self) -> bool:
        def call(*leaves: jax.Array) -> None:
            self.fn(*self.arguments(leaves), **self.kwargs)

        return dialect.can_be_traced(call, *self.leaves)

    def run(self, recorder: Recorder | None) -> object:
        """Call the function, on copies of the leaves."""
        with kept_running():
            if recorder is None:
                return self.fn(*self.arguments(list(map(_copied, self.leaves))), **self.kwargs)
            seeds = [recorder.seed(*pair) for pair in zip_longest(self.leaves, self.originals)]
            return self.record(recorder, seeds)

    def record(self, recorder: Recorder, seeds: Sequence[ArrayLike]) -> object:
        """Call the function under the recorder, with these for the leaves."""
        if not (self.structure.runs_code or self.structure.given_as_jax):
            return recorder.run(self.fn, self.arguments(seeds), self.kwargs)
        make = functools.partial(self.arguments, seeds)
        return recorder.run(self.fn, self.args, self.kwargs, make)

    def check_after_run(self, group: Group) -> None:
        """Make the collective checks that need a run first. Only a script has any."""

    def moved(self, shifts: Sequence[ArrayLike]) -> "Invocation":
        """The same call, with a shift added to each leaf."""
        leaves = [shifted(leaf, shift) for leaf, shift in zip(self.leaves, shifts)]
        return replace(self.spared(), leaves=leaves)

    def spared(self) -> "Invocation":
        """A copy whose run leaves the array arguments as they are for the next run."""
        return replace(self, args=list(map(_copied, self.args)), originals=())

    def split(self, result: object) -> tuple[PyTree, object]:
        """The output and the auxiliary data."""
        if not self.has_aux or result is None:
            return result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            pair = "a pair: (objective, auxiliary data)"
            raise Error(located(f"With has_aux=True the function must return {pair}."))
        return result[0], result[1]


def like(
    originals: Sequence[Any],
    structure: Structure | PyTreeDef,
    given: PyTree,
    name: str,
    original_name: str,
) -> list[Any]:
    """The leaves of a tangent or a cotangent that belong to inexact originals, in their dtypes."""
    try:
        leaves = structure.flatten_up_to(given)
    except (TypeError, ValueError):
        raise Error(
            located(f"The {name} must have the {original_name}'s structure, {structure}.")
        ) from None
    checked = []
    for leaf, original in zip(leaves, originals):
        if is_differentiable(original.dtype):
            # A recorded function may have float64 where JAX has none.
            is_jax_dtype = jax.dtypes.canonicalize_dtype(original.dtype) == original.dtype
            array = leaf if isinstance(leaf, jax.Array) and is_jax_dtype else np.asarray(leaf)
            if (
                array.shape != original.shape
                or array.dtype.kind not in "biufV" + original.dtype.kind
            ):
                message = (
                    f"The {original_name} has shape {original.shape} and dtype {original.dtype}, "
                    f"and its {name} has {array.shape} and {array.dtype}. "
                    f"Pass one like the {original_name}."
                )
                raise Error(located(message))
            checked.append(array.astype(original.dtype))
    return checked


def shifted(leaf: Any, shift: ArrayLike) -> Any:
    """The sum of a leaf and a shift, with the leaf's own type and dtype."""
    if isinstance(leaf, np.ndarray):
        return np.add(leaf, shift, out=np.empty_like(leaf), casting="same_kind")
    if isinstance(leaf, jax.Array):
        return leaf + np.asarray(shift, leaf.dtype)
    return type(leaf)(leaf + shift)


def _copied(thing: Any) -> Any:
    return thing.copy("K") if type(thing) is np.ndarray else thing


def _holds_jax_array(thing: object) -> bool:
    try:
        return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(thing))
    except (TypeError, ValueError, RecursionError):
        return False


def _normalised(given: Sequence[int], count: int) -> tuple[int, ...]:
    """The positions among `count` arguments, checked, and with none negative."""
    for position in given:
        if not -count <= position < count:
            problem = f"argnums names argument {position}, but {count} were passed by position."
            raise Error(located(f"{problem} Pass it by position."))
    result = tuple(position % count for position in given)
    if len(set(result)) < len(result):
        raise Error(located(f"argnums names an argument twice: {tuple(given)}."))
    return result
