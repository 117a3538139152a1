"""What a call demands if it is neither MPI's communication nor one of the script's functions."""

import ast

from mpiad.verifier.farms import needs as of
from mpiad.verifier.farms.needs import LENGTH, NONE, PEER, TRUTH, VALUE, Demands, Needs, behind
from mpiad.verifier.farms.outline import ANY_ITEM, NotShown, PathLink
from mpiad.verifier.farms.walk import BackwardWalk, arguments_of

_GETTERS = {"Get_rank": "rank", "Get_size": "size", "Get_source": "source", "Get_tag": "tag"}
EXITS = {"exit", "quit", "_exit", "Abort"}
_ADDING = {"append", "appendleft", "add"}
_REMOVING = {"pop", "popleft", "popitem", "remove", "discard", "clear"}
_READING = {
    *("copy", "count", "get", "index", "items", "keys", "values", "format", "join", "split"),
    *("all", "any", "astype", "dot", "item", "max", "mean", "min", "sum", "tolist", "reshape"),
    *("startswith", "endswith", "strip", "lower", "upper", "empty", "qsize"),
}
# Functions of libraries that change their first argument. So does any that is given out=.
_CHANGING = {"next", "setattr", "delattr", "shuffle", "copyto", "put", "putmask", "place", "at"}
_CHANGING |= {"heappush", "heappop", "heapify", "heapreplace", "heappushpop", "insort", "setitem"}
_REFLECTING = {"eval", "exec", "globals", "locals", "vars", "suppress"}


def before(walk: BackwardWalk, node: ast.Call, needs: Needs, after: Demands) -> Demands:
    """The demands before such a call."""
    function, arguments = node.func, arguments_of(node)
    name = function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")
    builtin = walk.outline.builtin(function)
    if name in _REFLECTING:
        raise NotShown(f"line {node.lineno} calls {name}")
    if name in EXITS:
        walk.failures += 1
        walk.matters += may_end_well(node)
    if isinstance(function, ast.Attribute) and name in _GETTERS:
        field = PathLink(True, _GETTERS[name])
        return walk.expression(function.value, behind(needs, field), after)
    if len(arguments) == 1 and builtin in ("len", "bool"):
        return walk.all(arguments, needs and (LENGTH if builtin == "len" else TRUTH), after)
    if len(arguments) == 1 and builtin == "int" and needs == PEER:
        return walk.all(arguments, PEER, after)
    is_copy = name == "array" or builtin in ("list", "tuple")
    if is_copy and node.args and needs and all(len(need.path) == 1 for need in needs - LENGTH):
        if builtin:  # A place in the copy of a dict is no key of the dict.
            needs = frozenset(need._replace(path=(ANY_ITEM,) * len(need.path)) for need in needs)
        return walk.expression(arguments[0], needs, walk.all(arguments[1:], VALUE, after))
    if isinstance(function, ast.Attribute) and not walk.outline.is_imported(function):
        return _method(walk, node, function, needs, after)
    changed = [keyword.value for keyword in node.keywords if keyword.arg == "out"]
    for base in changed + node.args[: name in _CHANGING]:
        effect, after = walk.store(base, ANY_ITEM, after)
        needs |= effect.needs | (VALUE if effect else NONE)
    return walk.expression(function, needs and VALUE, walk.computed(arguments, needs, after))


def _method(
    walk: BackwardWalk, node: ast.Call, function: ast.Attribute, needs: Needs, after: Demands
) -> Demands:
    base, name, arguments = function.value, function.attr, arguments_of(node)
    if name in _READING or name.startswith(("Get_", "Is_")):
        return walk.computed([base, *arguments], needs, after)
    if name in _REMOVING:
        wanted = behind(needs, ANY_ITEM) if name in ("pop", "popleft") else needs and VALUE
        can_fail = walk.handlers is not None
        after = walk.expression(base, wanted | (LENGTH if can_fail else NONE), after)
    effect, before = walk.store(base, ANY_ITEM, after)
    if name in _ADDING and not needs and len(arguments) == 1:
        if name == "add" and not effect.needs:
            return walk.key(base, arguments[0], effect, before)
        return walk.expression(arguments[0], effect.needs, before)
    if name in _REMOVING:
        if name != "pop":  # It compares the items with its argument.
            before |= of.naming_for(effect.needs if arguments else NONE)
        for argument in reversed(arguments):
            before = walk.key(base, argument, effect, before)
        return before
    needs |= effect.needs | (VALUE if effect else NONE)
    return walk.computed([base, *arguments], needs, before)


def may_end_well(exit: ast.Call) -> bool:
    """Whether a call that ends the rank may do so without a finding."""
    if isinstance(exit.func, ast.Attribute) and exit.func.attr == "Abort":
        return False
    return not (exit.args and isinstance(exit.args[0], ast.Constant) and exit.args[0].value)
