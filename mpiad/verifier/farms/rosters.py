"""Dicts that have workers as their keys, and whose use does not depend on the workers' numbers.

A key's value matters in general, and then the workers cannot stand for each other. A *roster* is a
variable for a dict that the script uses only in the ways that `_is_harmless` lists. All that its
keys decide is which worker an item belongs to, so they are needed only as peers.
"""

import ast
from collections import defaultdict

from mpiad.mpi_table import TRANSFER_METHODS
from mpiad.verifier.farms import needs as of
from mpiad.verifier.farms.needs import NOTHING, VALUE, Demands, Need, Needs
from mpiad.verifier.farms.outline import ScriptOutline


class Rosters:
    def __init__(self, outline: ScriptOutline) -> None:
        self._outline = outline
        nodes = list(ast.walk(outline.tree))
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._peers = {outline.variable(name) for node in nodes for name in _peers_of(node)}
        uses = defaultdict(list)
        for node in nodes:
            if isinstance(node, ast.Name | ast.arg):
                uses[outline.variable(node)].append(node)
        self.variables = {
            variable
            for variable, names in uses.items()
            if all(map(self._is_harmless, names)) and outline.is_only_assigned(variable, names)
        }

    def has(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and self._outline.variable(node) in self.variables

    def is_filled_by(self, node: ast.expr) -> bool:
        """Whether an expression is what a roster starts with."""
        parent = self._parents.get(node)
        return isinstance(parent, ast.Assign) and self.has(parent.targets[0])

    def listing(self, node: ast.expr, needs: Needs) -> Demands | None:
        """What a list of a roster's keys or items demands. None for any other expression."""
        match node:
            case ast.Call(ast.Name("list"), [ast.Call(ast.Attribute(roster, method))]):
                pass
            case ast.Call(ast.Name("list"), [roster]):
                method = "keys"
            case _:
                return None
        if not self.has(roster):
            return None
        shows_numbers = any(_needs_a_number(need, method) for need in needs)
        demands = of.on(self._outline.variable(roster), needs and VALUE)
        return demands | (of.naming() if shows_numbers else NOTHING)

    def _is_harmless(self, name: ast.AST) -> bool:
        parent = self._parents[name]
        outer = self._parents.get(parent)
        match parent, outer:
            case ast.Assign([target], ast.Dict([]) | ast.DictComp()), _:
                return target is name
            case (ast.While() | ast.If() | ast.BoolOp(), _) | (ast.UnaryOp(ast.Not()), _):
                return self._is_a_test(name)
            case (ast.Subscript(_, key), _) | (ast.Attribute(_, "pop"), ast.Call(_, [key], [])):
                is_a_peer = isinstance(key, ast.Name) and self._outline.variable(key) in self._peers
                return is_a_peer and key is not name and key is not parent
            case ast.Call(function, [_], []), _:
                return self._outline.builtin(function) in ("len", "list")
            case ast.Attribute(_, "keys" | "values" | "items"), ast.Call(function) as call:
                user = self._parents[call]
                is_listed = (
                    isinstance(user, ast.Call) and self._outline.builtin(user.func) == "list"
                )
                return function is parent and is_listed
        return False

    def _is_a_test(self, node: ast.AST) -> bool:
        """Whether only the truth of an expression is used."""
        parent = self._parents[node]
        if isinstance(parent, ast.BoolOp):
            return self._is_a_test(parent)
        return isinstance(parent, ast.While | ast.If | ast.UnaryOp)


def _peers_of(node: ast.AST) -> list[ast.Name]:
    """The names that a call of MPI is given as its source or destination."""
    match node:
        case ast.Call(ast.Attribute(_, method), args, keywords) if method in TRANSFER_METHODS:
            given: dict[str | None, ast.expr] = dict(zip(TRANSFER_METHODS[method].parameters, args))
            given |= {keyword.arg: keyword.value for keyword in keywords}
            peers = given.get("dest"), given.get("source")
            return [peer for peer in peers if isinstance(peer, ast.Name)]
    return []


def _needs_a_number(need: Need, method: str) -> bool:
    """Whether a need on the list from this method of a roster reaches a key as more than a peer."""
    if method == "values" or (not need.path and need.aspect in ("length", "truth")):
        return False
    if method == "items" and len(need.path) > 1 and need.path[1].key == 1:
        return False
    return need.aspect != "peer" or len(need.path) != 1 + (method == "items")
