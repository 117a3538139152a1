"""What `replicated=` names: whole arguments, or entries in them."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from mpiad.errors import Error, located

# An argument's position, the name of an entry in an argument, or a position and the keys that lead
# into that argument.
Item = int | str | tuple[Hashable, ...]
Replicated = int | str | Sequence[Item]


def items(given: Any) -> tuple[Item, ...]:
    """The option, checked as far as it can be without the arguments."""

    def checked(item: Any) -> Item:
        if isinstance(item, tuple | list):
            hash(path := (operator.index(item[0]), *item[1:]))
            return path
        return item if isinstance(item, str) else operator.index(item)

    try:
        return tuple(
            map(
                checked,
                given if isinstance(given, Sequence) and not isinstance(given, str) else [given],
            )
        )
    except (TypeError, IndexError):
        raise Error(
            located(
                "replicated must hold the positions of arguments, as in (0, 1), or entries of"
                f' dicts, as in ("nu",) or\n[(0, "nu")], and is {given!r}.'
            )
        ) from None


def flags(named: Sequence[Item], args: Sequence[Any], argnums: Sequence[int]) -> list[bool]:
    """For each leaf of the arguments at `argnums`, whether it is named."""
    leaves = [
        (n, *map(_key, path)) for n in argnums for path, _ in jax.tree.flatten_with_path(args[n])[0]
    ]
    paths = [_path(item, args, leaves) for item in named]
    for item, path in zip(named, paths):
        if len(path) > 1 and path[:1] in paths:
            raise Error(
                located(
                    f"replicated names all of argument {path[0]}, and also its entry {item!r}. For"
                    f" the entry alone,\nwrite replicated=[{path!r}]."
                )
            )
        if (
            len(path) > 1
            and path[0] in argnums
            and not any(leaf[: len(path)] == path for leaf in leaves)
        ):
            raise Error(
                located(
                    f"replicated names {item!r}, but argument {path[0]} has no array or float"
                    " there."
                )
            )
    return [any(leaf[: len(path)] == path for path in paths) for leaf in leaves]


def _key(entry: Any) -> Any:
    """From a step of one of JAX's paths."""
    return next(getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field))


def _path(
    item: Item, args: Sequence[Any], leaves: Sequence[tuple[Hashable, ...]]
) -> tuple[Hashable, ...]:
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
        raise Error(
            located(
                f"replicated names {item!r}, which arguments {owners[0]} and {owners[1]} both have."
                f" Say which you mean, as in replicated=[{(owners[0], item)!r}]."
            )
        )
    owners = owners or [
        position for position, arg in enumerate(args) if isinstance(arg, Mapping) and item in arg
    ]
    if not owners:
        raise Error(
            located(
                f"replicated names {item!r}, but no argument is a dict with that key. Name an"
                " argument by its\nposition, and an entry of an inner dict by its path, as in"
                ' replicated=[(0, "layer", "w")].'
            )
        )
    return owners[0], item
