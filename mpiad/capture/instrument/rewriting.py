"""Rewrites a syntax tree so that every operation that could touch a number passes through `hooks`.

Each new node takes the position of the one that it replaces, so tracebacks point into the user's
own source. The tree is rewritten from its leaves up, without recursion, since a generated formula
may have thousands of terms.
"""

import ast
import copy
from collections.abc import Callable, Iterator
from typing import Any

from mpiad.capture.instrument import rescaling

HOOKS = "__mpiad__"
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
    """Changes the tree in place.

    `register_site(line, variable)` gives the number that hooks are called with.
    """
    instrumenter = _Instrumenter(register_site)
    places = list(_places(tree))
    for node, *_ in places:
        instrumenter.survey(node)
    for node, parent, field, index in reversed(places):
        if rewrite := getattr(instrumenter, type(node).__name__, None):
            new = rewrite(node)
            if index is None:
                setattr(parent, field, new)
            else:
                getattr(parent, field)[index : index + 1] = new if isinstance(new, list) else [new]
    return tree


def _places(tree: ast.AST) -> Iterator[tuple[ast.AST, ast.AST, str, int | None]]:
    """Each node with its parent, its field and its index there: parents first, and from left to
    right.
    """
    pending: list[tuple[ast.AST, ast.AST, str, int | None]] = [(tree, tree, "", None)]
    while pending:
        yield (place := pending.pop())
        node, children = place[0], []
        for field, value in ast.iter_fields(node):
            if field not in _SKIPPED and type(node).__name__ != "TypeAlias":
                numbered: Any = enumerate(value) if isinstance(value, list) else [(None, value)]
                children += [
                    (child, node, field, index)
                    for index, child in numbered
                    if isinstance(child, ast.AST)
                ]
        pending += reversed(children)


def _at(original: Any, node: Any) -> Any:
    return ast.copy_location(node, original)


def _pattern(target: ast.expr) -> Any:
    """How a target unpacks: a tuple with an entry for each element, which is `...` for a starred
    one.
    """
    if not isinstance(target, ast.Tuple | ast.List):
        return None
    return tuple(
        ... if isinstance(element, ast.Starred) else _pattern(element) for element in target.elts
    )


def _variable(target: ast.expr) -> str:
    while isinstance(target, ast.Subscript):
        target = target.value
    return target.attr if isinstance(target, ast.Attribute) else getattr(target, "id", "")


def _is_literal(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant)


def _keeps_a_view(index: ast.expr) -> bool:
    literal = (
        index.operand
        if isinstance(index, ast.UnaryOp) and isinstance(index.op, ast.USub)
        else index
    )
    is_basic = isinstance(literal, ast.Constant) and type(literal.value) in (
        int,
        type(None),
        type(...),
    )
    return is_basic or isinstance(index, ast.Slice)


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


def _is_range_of_literals(node: ast.expr) -> bool:
    is_range = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "range"
    return is_range and all(map(_is_literal, getattr(node, "args", ())))


class _Instrumenter:
    """A method that is named after a kind of node returns what replaces one, once its children have
    been replaced.
    """

    def __init__(self, register_site: Callable[[int, str], int]) -> None:
        self._register_site = register_site
        self._variables: dict[ast.AST, str] = {}  # For the expressions whose result gets a name.
        # Methods being called, augmented targets, and the links of long chains.
        self._plain: set[ast.AST] = set()
        self._chains: dict[ast.AST, list[ast.BinOp]] = {}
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
                self._subtracted.update([node.value] if isinstance(node.op, ast.Sub) else [])
            elif isinstance(target, ast.Name) and target.id not in _names(node.value):
                self._assigned[target.id] = node.value
        elif isinstance(node, ast.FunctionDef):
            self._assigned = {}
        elif isinstance(node, ast.For | ast.comprehension) and _is_range_of_literals(node.iter):
            self._fixed_loops.add(node)
        elif isinstance(node, ast.BinOp):
            self._subtracted.update([node.right] if isinstance(node.op, ast.Sub) else [])
            if found := rescaling.find(node, self._assigned, node in self._subtracted):
                self._rescalings[found.scaling] = found._replace(scale=copy.deepcopy(found.scale))
            links = [node]
            while node not in self._plain and isinstance(left := links[-1].left, ast.BinOp):
                links.append(left)
            if len(links) > _DEEPEST_CHAIN:
                self._chains[node] = links[::-1]
                self._plain.update(links[1:])

    def _hook(self, name: str, at: Any, *args: Any) -> ast.Call:
        """A call of the hook, with these nodes or constants and the site of `at`."""
        site = self._register_site(at.lineno, self._variables.get(at, ""))
        # Python would report a method's call at the line where the attribute ends.
        start = ast.Pass(
            lineno=at.lineno,
            col_offset=at.col_offset,
            end_lineno=at.lineno,
            end_col_offset=at.col_offset,
        )
        function = _at(
            start, ast.Attribute(_at(start, ast.Name(HOOKS, ast.Load())), name, ast.Load())
        )
        arguments = [
            arg if isinstance(arg, ast.expr) else _at(at, ast.Constant(arg))
            for arg in (*args, site)
        ]
        return ast.copy_location(ast.Call(function, arguments, []), at)

    # Operators

    def BinOp(self, node: ast.BinOp) -> ast.expr:
        if links := self._chains.get(node):
            # As a chain of comparisons, which is flat and still evaluates each operand only when
            # its turn has come.
            terms: list[ast.expr] = [
                self._hook("term", link, link.right, _BINARY[type(link.op)]) for link in links
            ]
            chain = ast.Compare(
                self._hook("term", node, links[0].left, ""), [ast.Lt() for _ in terms], terms
            )
            return self._hook("total", node, _at(node, chain))
        if node in self._plain or (_is_literal(node.left) and _is_literal(node.right)):
            return node
        if found := self._rescalings.get(node):
            facts = found.scale, found.is_reciprocal, _is_literal(found.scale)
            setattr(
                node,
                found.unscaled,
                self._hook("scaled", found.rounding, getattr(node, found.unscaled), *facts),
            )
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
            return (
                test
                if isinstance(node.ops[0], ast.In)
                else ast.copy_location(ast.UnaryOp(ast.Not(), test), node)
            )
        if not all(is_identity := [isinstance(op, ast.Is | ast.IsNot) for op in node.ops]):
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
            value = self._hook(
                f"i{name}", node, _at(target, ast.Name(target.id, ast.Load())), node.value
            )
            return ast.copy_location(ast.Assign([target], value), node)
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
        return (
            node if isinstance(node, ast.Starred | ast.Constant) else self._hook(hook, node, node)
        )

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
        return (
            node if all(key is None or _is_literal(key) for key in node.keys) else self._built(node)
        )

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
        if isinstance(node.ctx, ast.Load) and not any(
            isinstance(part, ast.Slice) for part in parts
        ):
            return self._hook("at", node, node.value, node.slice)
        if isinstance(node.ctx, ast.Load) and all(map(_keeps_a_view, parts)):
            hook = "viewed"
        else:
            hook = "sliced" if parts and isinstance(parts[0], ast.Slice) else "item"
        node.value = self._hook(hook, node, node.value)
        return node

    def Attribute(self, node: ast.Attribute) -> ast.expr:
        if node not in self._plain:
            node.value = self._hook(
                "interior" if node.attr in _INTERIOR else "attribute", node, node.value
            )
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
        stored, loaded, deleted = (
            _at(node, ast.Name(_TEMPORARY, use())) for use in (ast.Store, ast.Load, ast.Del)
        )
        steps = [
            ast.Assign([target], self._hook("unpack", node, loaded, pattern) if pattern else loaded)
            for target, pattern in zip(node.targets, patterns)
        ]
        return [
            _at(node, step)
            for step in (ast.Assign([stored], node.value), *steps, ast.Delete([deleted]))
        ]

    def With(self, node: ast.With) -> ast.stmt:
        for item in node.items:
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
        """A pattern is left as it is.

        Its guard starts with hooks that look at what it has compared and bound.
        """
        at = node.subject
        subject = _at(at, ast.Name(_SUBJECT, ast.Load()))
        values = [
            [part.value for part in ast.walk(c.pattern) if isinstance(part, ast.MatchValue)]
            for c in node.cases
        ]
        value = self._hook("subject", at, at) if any(values) else at
        node.subject = _at(at, ast.NamedExpr(_at(at, ast.Name(_SUBJECT, ast.Store())), value))
        for case, compared in zip(node.cases, values):
            where = case.pattern
            steps = (
                [self._hook("matched", where, subject, _at(where, ast.Tuple(compared, ast.Load())))]
                if compared
                else []
            )
            for name, attribute in (
                {}
                if isinstance(where, ast.MatchAs) and not where.pattern
                else _captures(where).items()
            ):
                stored, loaded = (
                    _at(where, ast.Name(name, use())) for use in (ast.Store, ast.Load)
                )
                steps.append(
                    _at(
                        where,
                        ast.NamedExpr(
                            stored, self._hook("bound", where, subject, loaded, attribute)
                        ),
                    )
                )
            tests = [_at(where, ast.List([*steps], ast.Load()))] if steps else []
            tests += [self._hook("truth", case.guard, case.guard)] if case.guard else []
            case.guard = (
                _at(where, ast.BoolOp(ast.And(), tests)) if tests[1:] else next(iter(tests), None)
            )
        return node
