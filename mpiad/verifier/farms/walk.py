"""What the parts of the analysis share while they go backwards through a script.

`demands` has the algorithm and its terms.
"""

import abc
import ast
from collections.abc import Sequence

from mpiad.verifier.farms import needs as of
from mpiad.verifier.farms.needs import NONE, PEER, VALUE, Demands, Needs
from mpiad.verifier.farms.outline import PathLink, ScriptOutline
from mpiad.verifier.farms.rosters import Rosters


class BackwardWalk(abc.ABC):
    def __init__(self, outline: ScriptOutline) -> None:
        self.outline = outline
        self.rosters = Rosters(outline)
        self.tests: set[ast.expr] = set()  # These and the keys are witnessed.
        self.keys: set[ast.expr] = set()
        self.matters = self.failures = 0  # Counts of visits to code that matters, or that fails.
        self.handlers: Demands | None = None  # Their demands, if they catch what is raised here.

    @abc.abstractmethod
    def expression(self, node: ast.expr, needs: Needs, after: Demands) -> Demands:
        """The demands before an expression, given the needs on its value."""

    def store(self, base: ast.expr, link: PathLink, after: Demands) -> tuple[of.Effect, Demands]:
        """The effect of a store into an object, and the demands before the object is found."""
        slots = [place.extended(link) for place in self.outline.places(base)]
        effect = of.effect_of_store(self.outline, slots, after)
        self.matters += bool(effect)
        if effect:  # Which object it is matters too.
            indices = [part.slice for part in ast.walk(base) if isinstance(part, ast.Subscript)]
            after = self.all(indices, VALUE, after)
        return effect, self.expression(base, NONE, after)

    def key(self, base: ast.expr, key: ast.expr, effect: of.Effect, after: Demands) -> Demands:
        is_demanded = effect.needs or self.handlers is not None
        if effect and not is_demanded:
            self.keys.add(key)
        return self.expression(key, self.on_keys_of(base) if is_demanded else NONE, after)

    def on_keys_of(self, base: ast.expr) -> Needs:
        return PEER if self.rosters.has(base) else VALUE

    def all(self, nodes: Sequence[ast.expr], needs: Needs, after: Demands) -> Demands:
        for node in reversed(nodes):
            after = self.expression(node, needs, after)
        return after

    def computed(self, operands: Sequence[ast.expr], needs: Needs, after: Demands) -> Demands:
        """An operation whose result may depend on all of its operands."""
        is_demanded = needs or self.handlers is not None
        return self.all(operands, VALUE if is_demanded else NONE, after | of.naming_for(needs))


def arguments_of(node: ast.Call) -> list[ast.expr]:
    return [*node.args, *(keyword.value for keyword in node.keywords)]


def has_star(items: Sequence[ast.expr]) -> bool:
    return any(isinstance(item, ast.Starred) for item in items)
