"""What `replicated=` names: whole arguments, or entries in them."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from mpiad.errors import Error, located
from mpiad.gradient import containers
from mpiad.gradient.structure import Path

# An argument's position, the name of an entry in an argument, or a position and the keys that lead
# into that argument.
Item = int | str | tuple[Hashable, ...]
Replicated = int | str | Sequence[Item]


def items(given: object) -> tuple[Item, ...]:
    """The option as a tuple, checked as far as it can be without the arguments."""
    listed = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    try:
        return tuple(map(_item, listed))
    except (TypeError, IndexError):
        message = (
            "replicated must hold the positions of arguments, as in (0, 1), "
            'or entries of dicts, as in ("nu",) or\n'
            f'[(0, "nu")], and is {given!r}.'
        )
        raise Error(located(message)) from None


def _item(given: Any) -> Item:
    if isinstance(given, tuple | list):
        path = (operator.index(given[0]), *given[1:])
        hash(path)  # A key that is a list raises TypeError here.
        return path
    return given if isinstance(given, str) else operator.index(given)


def flags(
    named: Sequence[Item], args: Sequence[object], argnums: Sequence[int], leaves: Sequence[Path]
) -> list[bool]:
    """Whether each leaf of the arguments at `argnums`, given by its path, is in what is named."""
    paths = [_path(item, args, leaves) for item in named]
    for item, path in zip(named, paths):
        if len(path) == 1:
            continue
        if path[:1] in paths:
            message = (
                f"replicated names all of argument {path[0]}, and also its entry {item!r}. "
                f"For the entry alone,\nwrite replicated=[{path!r}]."
            )
            raise Error(located(message))
        if path[0] in argnums and not any(leaf[: len(path)] == path for leaf in leaves):
            lack = f"argument {path[0]} has no array or float there"
            raise Error(located(f"replicated names {item!r}, but {lack}."))
    return [any(leaf[: len(path)] == path for path in paths) for leaf in leaves]


def _has_entry(argument: object, name: str) -> bool:
    if isinstance(argument, Mapping):
        return name in argument
    found = containers.opened(argument)
    return found is not None and name in found[0].keys


def _path(item: Item, args: Sequence[object], leaves: Sequence[Path]) -> Path:
    """The item as an argument's position, and the keys that lead into that argument."""
    if not isinstance(item, str):
        position, *keys = item if isinstance(item, tuple) else (item,)
        assert isinstance(position, int)
        if not -len(args) <= position < len(args):
            count = f"{len(args)} were passed by position"
            raise Error(
                located(f"replicated names argument {position}, but {count}. Pass it by position.")
            )
        return (position % len(args), *keys)
    owners = list(dict.fromkeys(leaf[0] for leaf in leaves if leaf[1:2] == (item,)))
    if len(owners) > 1:
        message = (
            f"replicated names {item!r}, which arguments {owners[0]} and {owners[1]} both have. "
            f"Say which you mean, as in replicated=[{(owners[0], item)!r}]."
        )
        raise Error(located(message))
    owners = owners or [position for position, arg in enumerate(args) if _has_entry(arg, item)]
    if not owners:
        message = (
            f"replicated names {item!r}, "
            f"but no argument is a dict with that key, or has that field. "
            "Name an argument by its\n"
            "position, and an entry of an inner dict by its path, "
            'as in replicated=[(0, "layer", "w")].'
        )
        raise Error(located(message))
    return owners[0], item
