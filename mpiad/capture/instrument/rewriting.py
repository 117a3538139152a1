"""Rewrites a syntax tree so that every operation that could touch a number passes through `hooks`.

Each new node takes the position of the one that it replaces, so tracebacks point into the user's
own source. The tree is rewritten from its leaves up, without recursion, since a generated formula
may have thousands of terms.
"""

import ast
import copy
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from mpiad.capture.instrument import mask_uses, rescaling

N = TypeVar("N", bound=ast.AST)
# How a target unpacks: None if it does not, or else an entry for each element, `...` if starred.
Pattern: TypeAlias = "tuple[Pattern | EllipsisType, ...] | None"
_Located: TypeAlias = ast.expr | ast.stmt | ast.pattern | ast.keyword

HOOKS = "__mpiad__"  # The builtin under which instrumented code finds `dispatch/hooks.py`.
_TEMPORARY, _SUBJECT = "__mpiad_value__", "__mpiad_subject__"

_BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor_",
    ast.LShift: "lshift_",
    ast.RShift: "rshift_",
}
_COMPARISONS = {
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
_UNARY = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}
# These look at the frame that calls them.
_LEFT_ALONE = {"super", "locals", "globals", "vars", "dir"}
# The attributes through which an array's elements can be written, or its memory handed out.
_INTERIOR = {"real", "imag", "flat", "ctypes", "__array_interface__"}
# The fields that hold no code to watch.
_SKIPPED = {"annotation", "returns", "type_params", "pattern", "ctx", "op", "ops"}
_DEEPEST_CHAIN = 40  # Python compiles a tree less deep than the source that it accepts.


def instrument(tree: ast.Module, register_site: Callable[[int, str], int]) -> ast.Module:
    """Rewrite the tree in place, and return it.

    `register_site(line, variable)` gives the number that hooks are called with.
    """
    instrumenter = _Instrumenter(register_site, mask_uses.find(tree))
    places = list(_places(tree))
    for node, *_ in places:
        instrumenter.survey(node)
    for node, parent, field, index in reversed(places):
        rewrite = getattr(instrumenter, type(node).__name__, None)
        new = instrumenter.noting_masks(node, rewrite(node) if rewrite else node)
        if new is not node and index is None:
            setattr(parent, field, new)
        elif new is not node and index is not None:
            getattr(parent, field)[index : index + 1] = new if isinstance(new, list) else [new]
    return tree


class _NodePlace(NamedTuple):
    node: ast.AST
    parent: ast.AST
    field: str
    position: int | None  # If the field is a list.


def _places(tree: ast.AST) -> Iterator[_NodePlace]:
    """Every node's place, parents first and from left to right."""
    pending = [_NodePlace(tree, tree, "", None)]
    while pending:
        place = pending.pop()
        yield place
        node, children = place.node, []
        for field, value in ast.iter_fields(node):
            if field not in _SKIPPED and type(node).__name__ != "TypeAlias":
                numbered: Any = enumerate(value) if isinstance(value, list) else [(None, value)]
                children += [
                    _NodePlace(child, node, field, index)
                    for index, child in numbered
                    if isinstance(child, ast.AST)
                ]
        pending += reversed(children)


def _at(original: ast.AST, node: N) -> N:
    return ast.copy_location(node, original)


def _pattern(target: ast.expr) -> Pattern:
    if not isinstance(target, ast.Tuple | ast.List):
        return None
    return tuple(
        ... if isinstance(element, ast.Starred) else _pattern(element) for element in target.elts
    )


def _variable(target: ast.expr) -> str:
    """The name under which a printed adjoint shows what is assigned to this target."""
    while isinstance(target, ast.Subscript):
        target = target.value
    return target.attr if isinstance(target, ast.Attribute) else getattr(target, "id", "")


def _is_literal(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant)


def _keeps_a_view(index: ast.expr) -> bool:
    """Whether this part of an index is sure to be basic: a slice, an integer, None or `...`."""
    if isinstance(index, ast.Slice):
        return True
    if isinstance(index, ast.UnaryOp) and isinstance(index.op, ast.USub):
        index = index.operand
    return isinstance(index, ast.Constant) and type(index.value) in (int, type(None), EllipsisType)


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _captures(pattern: ast.pattern) -> dict[str, str]:
    """The names that a pattern binds, each with the attribute that it reads, if it does."""
    nodes = list(ast.walk(pattern))
    classes = [node for node in nodes if isinstance(node, ast.MatchClass)]
    attributes: dict[ast.AST, str] = {
        inner: name for node in classes for name, inner in zip(node.kwd_attrs, node.kwd_patterns)
    }
    names = ((getattr(node, "name", None) or getattr(node, "rest", None), node) for node in nodes)
    return dict(sorted((name, attributes.get(node, "")) for name, node in names if name))


def _compared_values(pattern: ast.pattern) -> list[ast.expr]:
    return [part.value for part in ast.walk(pattern) if isinstance(part, ast.MatchValue)]


def _is_range_of_literals(node: ast.expr) -> bool:
    is_range = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "range"
    return is_range and all(map(_is_literal, getattr(node, "args", ())))


class _Instrumenter:
    """Rewrites one tree, whose nodes have all been through `survey` first.

    A method that is named after a kind of node returns what replaces such a node. It is called once
    the node's children have been replaced.
    """

    def __init__(self, register_site: Callable[[int, str], int], masks: mask_uses.MaskUses) -> None:
        self._register_site = register_site
        self._masks = masks
        self._variables: dict[ast.AST, str] = {}  # For the expressions whose result gets a name.
        # The nodes that get no hook: methods being called, augmented targets, links of long chains.
        self._plain: set[ast.AST] = set()
        self._chains: dict[ast.AST, list[ast.BinOp]] = {}  # Long formulas, innermost link first.
        self._fixed_loops: set[ast.AST] = set()
        self._assigned: dict[str, ast.expr] = {}  # In the function that is being surveyed.
        self._subtracted: set[ast.AST] = set()
        self._rescalings: dict[ast.AST, rescaling.Rescaling] = {}

    def survey(self, node: ast.AST) -> None:
        """Note what can only be seen before the node's children have been replaced."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            self._plain.add(node.func)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            self._variables |= dict.fromkeys((node, node.value, target), _variable(target))
            if isinstance(node, ast.AugAssign):
                self._plain.add(target)
                if isinstance(node.op, ast.Sub):
                    self._subtracted.add(node.value)
            elif isinstance(target, ast.Name) and target.id not in _names(node.value):
                self._assigned[target.id] = node.value
        elif isinstance(node, ast.FunctionDef):
            self._assigned = {}
        elif isinstance(node, ast.For | ast.comprehension) and _is_range_of_literals(node.iter):
            self._fixed_loops.add(node)
        elif isinstance(node, ast.BinOp):
            self._survey_operation(node)

    def _survey_operation(self, node: ast.BinOp) -> None:
        if isinstance(node.op, ast.Sub):
            self._subtracted.add(node.right)
        if found := rescaling.find(node, self._assigned, node in self._subtracted):
            self._rescalings[found.scaling] = found._replace(scale=copy.deepcopy(found.scale))
        links = [node]
        while node not in self._plain and isinstance(left := links[-1].left, ast.BinOp):
            links.append(left)
        if len(links) > _DEEPEST_CHAIN:
            self._chains[node] = links[::-1]
            self._plain.update(links[1:])

    def _hook(self, name: str, at: _Located, *args: Any) -> ast.Call:
        """A call of the hook, with these nodes or constants and the site of `at`."""
        site = self._register_site(at.lineno, self._variables.get(at, ""))
        # Python would report a method's call at the line where the attribute ends.
        start = ast.Pass(
            lineno=at.lineno,
            col_offset=at.col_offset,
            end_lineno=at.lineno,
            end_col_offset=at.col_offset,
        )
        hooks = _at(start, ast.Name(HOOKS, ast.Load()))
        function = _at(start, ast.Attribute(hooks, name, ast.Load()))
        arguments = [
            arg if isinstance(arg, ast.expr) else _at(at, ast.Constant(arg))
            for arg in (*args, site)
        ]
        return _at(at, ast.Call(function, arguments, []))

    def noting_masks(self, node: Any, new: Any) -> Any:
        """What replaces a node, in the hooks that it needs if it is a mask that only selects."""

        def key(whole: ast.expr) -> tuple[int | None, ...]:
            return whole.lineno, whole.col_offset, whole.end_lineno, whole.end_col_offset

        masks = self._masks
        if made := masks.made.get(node):
            new = self._hook("mask", node, new, *made, key(node))
        if place := masks.parts.get(node):
            new = self._hook("part_of_a_mask", node, new, key(place[0]), place[1])
        if consumer := masks.selecting.get(node):
            new = self._hook("selecting", consumer, new)
        return new

    # Operators

    def BinOp(self, node: ast.BinOp) -> ast.expr:
        if links := self._chains.get(node):
            # A chain of comparisons is flat, and still evaluates each operand only in its turn.
            terms: list[ast.expr] = [
                self._hook("term", link, link.right, _BINARY[type(link.op)]) for link in links
            ]
            first = self._hook("term", node, links[0].left, "")
            chain = ast.Compare(first, [ast.Lt() for _ in terms], terms)
            return self._hook("total", node, _at(node, chain))
        if node in self._plain or (_is_literal(node.left) and _is_literal(node.right)):
            return node
        if found := self._rescalings.get(node):
            facts = found.scale, found.is_reciprocal, _is_literal(found.scale)
            scaled = self._hook("scaled", found.rounding, getattr(node, found.unscaled), *facts)
            setattr(node, found.unscaled, scaled)
        return self._hook(_BINARY[type(node.op)], node, node.left, node.right)

    def UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            node.operand = self._hook("truth", node, node.operand)
        elif type(node.op) in _UNARY and not _is_literal(node.operand):
            return self._hook(_UNARY[type(node.op)], node, node.operand)
        return node

    def Compare(self, node: ast.Compare) -> ast.expr:
        names = [_COMPARISONS.get(type(op)) for op in node.ops]
        if len(names) == 1 and names[0]:
            return self._hook(names[0], node, node.left, *node.comparators)
        if len(names) == 1 and isinstance(node.ops[0], ast.In | ast.NotIn):
            test = self._hook("contains", node, node.left, *node.comparators)
            is_negated = isinstance(node.ops[0], ast.NotIn)
            return _at(node, ast.UnaryOp(ast.Not(), test)) if is_negated else test
        is_identity = [isinstance(op, ast.Is | ast.IsNot) for op in node.ops]
        if not all(is_identity):
            hook = "pinned" if any(is_identity) else "chained"
            node.left = self._hook(hook, node, node.left)
            node.comparators = [self._hook(hook, node, part) for part in node.comparators]
        return node

    def BoolOp(self, node: ast.BoolOp) -> ast.expr:
        node.values[:-1] = [self._hook("truth", node, value) for value in node.values[:-1]]
        return node

    def AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        target, name = node.target, _BINARY[type(node.op)]
        if isinstance(target, ast.Name):
            loaded = _at(target, ast.Name(target.id, ast.Load()))
            return _at(node, ast.Assign([target], self._hook(f"i{name}", node, loaded, node.value)))
        hook = "updated_item" if isinstance(target, ast.Subscript) else "updated_attribute"
        target.value = self._hook(hook, node, target.value)
        return node

    # Text

    def JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return self._hook("joined", node, _at(node, ast.Tuple(node.values, ast.Load())))

    def FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        conversion = chr(node.conversion) if node.conversion > 0 else ""
        return self._hook("field", node, node.value, conversion, node.format_spec or "")

    # Sets and dicts, which compare their keys

    def _key(self, node: ast.expr, hook: str = "key") -> ast.expr:
        if isinstance(node, ast.Starred):
            node.value = self._hook("members", node, node.value)
            return node
        return node if _is_literal(node) else self._hook(hook, node, node)

    def _built(self, node: ast.expr) -> ast.expr:
        return self._hook("built", node, self._hook("building", node), node)

    def Set(self, node: ast.Set) -> ast.expr:
        node.elts = [self._key(element, "member") for element in node.elts]
        return node if all(map(_is_literal, node.elts)) else self._built(node)

    def SetComp(self, node: ast.SetComp) -> ast.expr:
        node.elt = self._key(node.elt, "member")
        return self._built(node)

    def Dict(self, node: ast.Dict) -> ast.expr:
        node.values = [
            value if key else self._hook("entries", value, value)
            for key, value in zip(node.keys, node.values)
        ]
        node.keys = [key and self._key(key) for key in node.keys]
        has_literal_keys = all(key is None or _is_literal(key) for key in node.keys)
        return node if has_literal_keys else self._built(node)

    def DictComp(self, node: ast.DictComp) -> ast.expr:
        node.key = self._key(node.key)
        return self._built(node)

    # Calls, items and attributes

    def Call(self, node: ast.Call) -> ast.expr:
        if getattr(node.func, "id", "") not in _LEFT_ALONE:
            node.func = self._hook("call", node, node.func)
        return node

    def keyword(self, node: ast.keyword) -> ast.keyword:
        if node.arg is None:
            node.value = self._hook("entries", node, node.value)
        return node

    def Subscript(self, node: ast.Subscript) -> ast.expr:
        if node in self._plain:
            return node
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        is_read = isinstance(node.ctx, ast.Load)
        if is_read and not any(isinstance(part, ast.Slice) for part in parts):
            return self._hook("at", node, node.value, node.slice)
        if is_read and all(map(_keeps_a_view, parts)):
            hook = "viewed"
        else:
            hook = "sliced" if parts and isinstance(parts[0], ast.Slice) else "item"
        node.value = self._hook(hook, node, node.value)
        return node

    def Attribute(self, node: ast.Attribute) -> ast.expr:
        if node not in self._plain:
            hook = "interior" if node.attr in _INTERIOR else "attribute"
            node.value = self._hook(hook, node, node.value)
        return node

    # Iteration, which makes numbers that no other hook sees

    def For(self, node: ast.For | ast.comprehension) -> ast.AST:
        if not getattr(node, "is_async", False):
            hook = "fixed_loop" if node in self._fixed_loops else "loop"
            node.iter = self._hook(hook, node.iter, node.iter, _pattern(node.target))
        return node

    def comprehension(self, node: ast.comprehension) -> ast.AST:
        node.ifs = [self._hook("truth", test, test) for test in node.ifs]
        return self.For(node)

    def Assign(self, node: ast.Assign) -> ast.stmt | list[ast.stmt]:
        patterns = list(map(_pattern, node.targets))
        if not any(patterns):
            return node
        if len(patterns) == 1:
            node.value = self._hook("unpack", node, node.value, patterns[0])
            return node
        # Several targets unpack one value, each in its own way.
        stored, loaded, deleted = (
            _at(node, ast.Name(_TEMPORARY, use())) for use in (ast.Store, ast.Load, ast.Del)
        )
        steps = [
            ast.Assign([target], self._hook("unpack", node, loaded, pattern) if pattern else loaded)
            for target, pattern in zip(node.targets, patterns)
        ]
        statements = [ast.Assign([stored], node.value), *steps, ast.Delete([deleted])]
        return [_at(node, statement) for statement in statements]

    def With(self, node: ast.With) -> ast.stmt:
        for item in node.items:
            item.context_expr = self._hook("managed", node, item.context_expr)
            if item.optional_vars and (pattern := _pattern(item.optional_vars)):
                item.context_expr = self._hook("entered", node, item.context_expr, pattern)
        return node

    def Starred(self, node: ast.Starred | ast.YieldFrom) -> ast.expr:
        if not isinstance(getattr(node, "ctx", None), ast.Store):
            node.value = self._hook("unpack", node, node.value, ())
        return node

    YieldFrom = Starred

    # Branches

    def If(self, node: ast.If | ast.IfExp | ast.Assert) -> ast.AST:
        node.test = self._hook("truth", node.test, node.test)
        return node

    IfExp = Assert = If

    def While(self, node: ast.While) -> ast.stmt:
        test = self._hook("truth", node.test, node.test)
        node.test = _at(test, ast.BoolOp(ast.And(), [self._hook("again", test), test]))
        return node

    def Match(self, node: ast.Match) -> ast.stmt:
        """Leave the patterns as they are, and start each guard with hooks that look at them."""
        at = node.subject
        compared = [_compared_values(case.pattern) for case in node.cases]
        value = self._hook("subject", at, at) if any(compared) else at
        node.subject = _at(at, ast.NamedExpr(_at(at, ast.Name(_SUBJECT, ast.Store())), value))
        subject = _at(at, ast.Name(_SUBJECT, ast.Load()))
        for case, values in zip(node.cases, compared):
            tests: list[ast.expr] = []
            if steps := self._after_a_match(case.pattern, subject, values):
                tests.append(_at(case.pattern, ast.List(steps, ast.Load())))  # Always true.
            if case.guard:
                tests.append(self._hook("truth", case.guard, case.guard))
            if len(tests) > 1:
                case.guard = _at(case.pattern, ast.BoolOp(ast.And(), tests))
            elif tests:
                case.guard = tests[0]
        return node

    def _after_a_match(
        self, pattern: ast.pattern, subject: ast.Name, compared: list[ast.expr]
    ) -> list[ast.expr]:
        """Calls that show the hooks what the pattern has compared, and what it has bound."""
        steps: list[ast.expr] = []
        if compared:
            values = _at(pattern, ast.Tuple(compared, ast.Load()))
            steps.append(self._hook("matched", pattern, subject, values))
        if isinstance(pattern, ast.MatchAs) and not pattern.pattern:
            return steps  # It binds the subject itself.
        for name, attribute in _captures(pattern).items():
            stored = _at(pattern, ast.Name(name, ast.Store()))
            loaded = _at(pattern, ast.Name(name, ast.Load()))
            value = self._hook("bound", pattern, subject, loaded, attribute)
            steps.append(_at(pattern, ast.NamedExpr(stored, value)))
        return steps
