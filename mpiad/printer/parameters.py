"""The printed function's parameters, and how their leaves are reached in its text."""

import inspect
import keyword
import pickle
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from mpiad.gradient import containers
from mpiad.printer import literals
from mpiad.printer.support.arguments import as_dicts
from mpiad.printer.write.variables import Variables
from mpiad.typing import PyTree, UserFunction

_SEQUENCES = (list, tuple)


class Parameter(NamedTuple):
    """One parameter of the printed function.

    A "data" one may have other values in a later call, but gets no gradient. A "fixed" one must
    stay as it was.
    """

    name: str
    role: Literal["differentiated", "data", "fixed"]
    # Dicts, lists and tuples of numbers and arrays, with `...` for what cannot be compared. Or an
    # object's attributes.
    example: PyTree
    leaves: Sequence[int] = ()  # Their places among the program's inputs.
    has_classes: bool = False  # Whether dicts and tuples stand for the user's classes.
    is_summed: bool = False  # Whether the ranks' gradients are added up, as for a script's number.


def names_of(fn: UserFunction, count: int) -> list[str]:
    """Names for the function's first `count` arguments: its own, as far as it has any."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"argument_{position}" for position in range(len(names), count))][:count]


def usable(names: Sequence[str]) -> list[str]:
    """Distinct identifiers that hide nothing which the text needs."""
    variables = Variables(["comm", "comm_bar"])
    chosen: list[str] = []
    for name in names:
        chosen.append(variables.name(name, chosen))
    return chosen


def snapshot(thing: Any) -> PyTree:
    """Copy an argument as an example, which has `...` for all that cannot be compared later."""
    if type(thing) is dict and set(map(type, thing)) in (set(), {str}, {int}):
        return {key: snapshot(thing[key]) for key in sorted(thing)}
    if type(thing) in _SEQUENCES or (isinstance(thing, tuple) and hasattr(thing, "_fields")):
        return (list if type(thing) is list else tuple)(map(snapshot, thing))
    is_array = isinstance(thing, np.ndarray | np.generic | jax.Array)
    if is_array and getattr(thing.dtype, "char", "O") in "?bBhHiIlLefdFD":
        return np.array(thing)
    return thing if type(thing) in (bool, int, float, complex, str, type(None)) else ...


def attributes(thing: object) -> dict[str, PyTree]:
    """Snapshots of an object's public attributes, as far as they can be compared."""
    held = {} if isinstance(thing, ModuleType | type) else getattr(thing, "__dict__", {})
    names = (
        name
        for name in held
        if name.isidentifier() and name[0] != "_" and not keyword.iskeyword(name)
    )
    return {name: example for name in names if is_whole(example := snapshot(held[name]))}


def unchanged(before: dict[str, PyTree], thing: object) -> PyTree:
    """An example of an object, without the attributes that a run has changed.

    Those are its work space.
    """
    after = attributes(thing)
    kept = {
        name: old
        for name, old in before.items()
        if pickle.dumps(old) == pickle.dumps(after.get(name, ...))
    }
    return SimpleNamespace(**kept) if kept else ...


def is_whole(example: PyTree) -> bool:
    """Whether the example has all of its argument, so that all of that can be compared."""
    return not any(leaf is ... or isinstance(leaf, SimpleNamespace) for _, leaf in paths(example))


def paths(example: PyTree, path: str = "") -> Iterator[tuple[str, PyTree]]:
    """The subscripts that lead to each leaf, in JAX's order, and the leaf."""
    if isinstance(example, (dict, *_SEQUENCES)):
        for key in example if isinstance(example, dict) else range(len(example)):
            yield from paths(example[key], f"{path}[{_key(key)}]")
    elif example is not None:
        yield path, example


def is_inexact(leaf: object) -> bool:
    return leaf is not ... and np.asarray(leaf).dtype.kind in "fc"


def leaf_paths(example: PyTree) -> list[str]:
    """The subscripts that lead to the floats, which are the program's inputs."""
    return [path for path, leaf in paths(example) if is_inexact(leaf)]


def flat_keys(parameter: Parameter, types: Sequence[Any]) -> range | list[str | int] | None:
    """The keys of a list or a dict that has only inputs of float64, given the program's types."""
    example = parameter.example
    if not isinstance(example, (dict, *_SEQUENCES)):
        return None
    items = example.values() if isinstance(example, dict) else example
    are_inputs = len(parameter.leaves) == len(items) and all(type(x) is np.ndarray for x in items)
    if not are_inputs or any(types[number].dtype != np.float64 for number in parameter.leaves):
        return None
    return list(example) if isinstance(example, dict) else range(len(example))


def of_argument(argument: object, variables: object) -> PyTree:
    """An example of a differentiated argument, or `...` if printed code cannot take it.

    `variables` is like the argument, with None for all that is fixed or derived.
    """

    def merged(example: PyTree, variable: PyTree) -> PyTree:
        if isinstance(example, dict):
            return {key: merged(item, (variable or {}).get(key)) for key, item in example.items()}
        if isinstance(example, _SEQUENCES):
            return type(example)(map(merged, example, variable or [None] * len(example)))
        if variable is not None:
            return np.array(variable)
        return ... if example is not None and is_inexact(example) else example

    plain = as_dicts(variables)
    if not is_whole(snapshot(plain)):
        return ...
    return merged(snapshot(as_dicts(argument)), plain)


def has_classes(argument: object) -> bool:
    """Whether there is a dataclass, a namespace or a named tuple in a differentiated argument."""
    if not (found := containers.opened(argument)):
        return False
    container, items = found
    return container.kind not in (dict, *_SEQUENCES) or any(map(has_classes, items))


def rebuilt(example: PyTree, leaf: Callable[[PyTree], str], keeps_tuples: bool) -> str:
    """An operation's text for the example's structure, with the text that `leaf` gives for each."""
    if isinstance(example, dict):
        items = (
            f"{_key(key)}: {rebuilt(item, leaf, keeps_tuples)}" for key, item in example.items()
        )
        return f"{{{{{', '.join(items)}}}}}"
    if isinstance(example, SimpleNamespace):
        items = (
            f"{name}={rebuilt(item, leaf, keeps_tuples)}" for name, item in vars(example).items()
        )
        return f"types.SimpleNamespace({', '.join(items)})"
    if isinstance(example, _SEQUENCES):
        listed = "".join(f"{rebuilt(item, leaf, keeps_tuples)}, " for item in example)
        return f"({listed})" if keeps_tuples and isinstance(example, tuple) else f"[{listed}]"
    return "None" if example is None else leaf(example)


def _key(key: str | int) -> str:
    return literals.string(key) if isinstance(key, str) else str(key)
