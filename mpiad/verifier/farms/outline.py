"""A script's variables, functions and aliases, as far as its source tells them.

A *place* is a variable and a path of attributes and items from it, such as `self.queue[0]`.
"""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
Span = tuple[int, int, int | None, int | None]  # Where a node is in the source.
LONGEST_PATH = 4


class NotShown(Exception):
    """The reduction cannot be shown to be sound. The text says why, and follows "since"."""


class ScopedName(NamedTuple):
    scope: ast.AST | None  # A function, None for the module, or a loop for its hidden iterator.
    name: str


class PathLink(NamedTuple):
    """One step of a path."""

    is_attribute: bool
    key: object  # A name or a constant index. An ellipsis stands for any item.


Path = tuple[PathLink, ...]
ANY_ITEM = PathLink(False, ...)


class Place(NamedTuple):
    variable: ScopedName
    path: Path = ()

    def extended(self, *links: PathLink) -> "Place":
        return Place(self.variable, (*self.path, *links))


def span(node: ast.expr) -> Span:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def link_for(index: ast.expr) -> PathLink:
    return PathLink(False, index.value) if isinstance(index, ast.Constant) else ANY_ITEM


class ScriptOutline:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self._variables: dict[ast.AST, ScopedName] = {}  # For names, parameters and definitions.
        self._bindings = Counter[ScopedName]()
        self._imported: set[ScopedName] = set()
        self._definitions: dict[ScopedName, list[Function]] = defaultdict(list)
        self._methods: dict[str, list[Function]] = defaultdict(list)
        self._constructors: dict[ScopedName, list[Function]] = defaultdict(list)
        self._origins: dict[ScopedName, set[Place]] = defaultdict(set)
        self.functions = [node for node in ast.walk(tree) if isinstance(node, Function)]
        self._resolve(tree, [])
        self._constants = {
            self.variable(node.targets[0]): node.value
            for node in tree.body
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        }
        self._find_origins()

    def variable(self, node: ast.AST) -> ScopedName:
        return self._variables[node]

    def constant(self, node: ast.expr) -> ast.Constant | None:
        """The literal that an expression is, or that a global is given once and for all."""
        if isinstance(node, ast.Name) and self._bindings[variable := self.variable(node)] == 1:
            node = self._constants.get(variable, node)
        match node:
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return ast.Constant(-number)
        return node if isinstance(node, ast.Constant) else None

    def is_only_assigned(self, variable: ScopedName, names: Sequence[ast.AST]) -> bool:
        """Whether a variable is bound, and only by some of these names. An import has none."""
        stores = sum(isinstance(getattr(name, "ctx", None), ast.Store) for name in names)
        return 0 < stores == self._bindings[variable]

    def is_imported(self, node: ast.expr) -> bool:
        """Whether an expression is an imported name, or an attribute of one."""
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and self.variable(node) in self._imported

    def builtin(self, node: ast.expr) -> str:
        """The name of an expression that the script does not bind, or else nothing."""
        is_free = isinstance(node, ast.Name) and not self._bindings[self.variable(node)]
        return self.variable(node).name if is_free else ""

    def callees(self, function: ast.expr) -> Sequence[Function]:
        """The script's functions that a call may run. A method is known only by its name."""
        if isinstance(function, ast.Attribute) and not self.is_imported(function):
            return self._methods.get(function.attr, ())
        if isinstance(function, ast.Name):
            variable = self.variable(function)
            definitions = self._definitions.get(variable, ())
            if definitions and len(definitions) == self._bindings[variable]:
                return definitions
            return self._constructors.get(variable, ())
        return ()

    def arguments(self, call: ast.Call, callee: Function) -> dict[ScopedName, ast.expr] | None:
        """What each parameter is given, but for a constructor's self. None if that is not plain."""
        signature = callee.args
        if signature.vararg or signature.kwarg or any(k.arg is None for k in call.keywords):
            return None
        if any(isinstance(argument, ast.Starred) for argument in call.args):
            return None
        positional = [*signature.posonlyargs, *signature.args]
        given = dict(zip(reversed(positional), reversed(signature.defaults)))
        given |= {
            p: value for p, value in zip(signature.kwonlyargs, signature.kw_defaults) if value
        }
        if isinstance(call.func, ast.Attribute):
            given |= zip(positional, [call.func.value, *call.args])
        else:
            given |= zip(positional[callee.name == "__init__" :], call.args)
        by_name = {parameter.arg: parameter for parameter in (*positional, *signature.kwonlyargs)}
        given |= {by_name[k.arg]: k.value for k in call.keywords if k.arg in by_name}
        return {self.variable(parameter): value for parameter, value in given.items()}

    def places(self, node: ast.expr) -> list[Place]:
        """The places whose object an expression may be, or be a view of."""
        match node:
            case ast.Name():
                return [] if self.is_imported(node) else [Place(self.variable(node))]
            case ast.Attribute(base, name):
                return [place.extended(PathLink(True, name)) for place in self.places(base)]
            case ast.Subscript(base, ast.Slice()):
                return self.places(base)
            case ast.Subscript(base, index):
                return [place.extended(link_for(index)) for place in self.places(base)]
            case ast.IfExp(_, body, orelse):
                return [*self.places(body), *self.places(orelse)]
            case ast.BoolOp(_, values):
                return [place for value in values for place in self.places(value)]
            case ast.NamedExpr(target):
                return self.places(target)
            case ast.Call(ast.Attribute(base, "get" | "setdefault")):
                return [place.extended(ANY_ITEM) for place in self.places(base)]
            case ast.Call(function):
                return [Place(ScopedName(callee, "return")) for callee in self.callees(function)]
        return []

    def origins(self, variable: ScopedName) -> set[Place]:
        """The places from which a variable may have its object, itself among them."""
        return self._origins.get(variable, set()) | {Place(variable)}

    def escaping(self) -> Iterator[Function | ast.Lambda]:
        """The functions that may run without a call that names them."""
        nodes = list(ast.walk(self.tree))
        called = {part for n in nodes if isinstance(n, ast.Call) for part in _alternatives(n.func)}
        for node in nodes:
            if isinstance(node, ast.Lambda):
                yield node
            elif isinstance(node, ast.Name) and node not in called:
                yield from self._definitions.get(self.variable(node), ())
            elif isinstance(node, ast.Attribute) and node not in called:
                yield from self._methods.get(node.attr, ())
            elif isinstance(node, Function):
                is_special = node.name.startswith("__") and node.name != "__init__"
                if is_special or not is_plain(node):
                    yield node

    def _resolve(self, scope: ast.AST, outer: list[dict[str, ScopedName]]) -> None:
        """Find the variable behind each name in a function or the module."""
        nodes = list(own_nodes(scope))
        owner = scope if outer else None
        globals_ = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        nonlocals = {name for n in nodes if isinstance(n, ast.Nonlocal) for name in n.names}
        bound = {node: name for node in nodes if (name := _bound_name(node))}
        visible = {name: variable for names in outer for name, variable in names.items()}
        visible |= {name: ScopedName(owner, name) for name in set(bound.values()) - nonlocals}
        visible |= {name: ScopedName(None, name) for name in globals_}
        for node in nodes:
            name = bound.get(node) or (node.id if isinstance(node, ast.Name) else "")
            if name:
                self._variables[node] = visible.get(name, ScopedName(None, name))
        classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
        methods = {f: kind for kind in classes for f in kind.body if isinstance(f, Function)}
        for node in bound:
            variable = self.variable(node)
            if isinstance(node, Function) and node in methods:
                self._methods[node.name].append(node)
                if node.name == "__init__":
                    self._constructors[self.variable(methods[node])].append(node)
                continue
            self._bindings[variable] += 1
            if isinstance(node, Function):
                self._definitions[variable].append(node)
            elif isinstance(node, ast.alias):
                self._imported.add(variable)
        for node in nodes:
            if isinstance(node, Function | ast.Lambda):
                self._resolve(node, [*outer, visible])

    def _find_origins(self) -> None:
        copies = list(self._copies())
        has_grown = True
        while has_grown:
            has_grown = False
            for variable, source in copies:
                found = {
                    origin.extended(*source.path)
                    for origin in self.origins(source.variable)
                    if len(origin.path) + len(source.path) <= LONGEST_PATH
                }
                has_grown |= not found <= self._origins[variable]
                self._origins[variable] |= found

    def _copies(self) -> Iterator[tuple[ScopedName, Place]]:
        """Each variable with each place from which it is assigned."""
        for node in ast.walk(self.tree):
            match node:
                case ast.Assign(targets, value):
                    for target in targets:
                        yield from self._assigned(target, value, ())
                case ast.NamedExpr(name, value) | ast.AnnAssign(name, _, ast.expr() as value):
                    yield from self._assigned(name, value, ())
                case ast.For(target, iterable) | ast.comprehension(target, iterable):
                    yield from self._iterated(target, iterable)
                    yield from ((ScopedName(node, ""), place) for place in self.places(iterable))
                case ast.Call(function):
                    for callee in self.callees(function):
                        for variable, value in (self.arguments(node, callee) or {}).items():
                            yield from ((variable, place) for place in self.places(value))
                case ast.FunctionDef():
                    result = ScopedName(node, "return")
                    if node.name == "__init__" and node.args.args:
                        yield result, Place(self.variable(node.args.args[0]))
                    for part in own_nodes(node):
                        if isinstance(part, ast.Return) and part.value:
                            yield from ((result, place) for place in self.places(part.value))

    def _iterated(self, target: ast.expr, items: ast.expr) -> Iterator[tuple[ScopedName, Place]]:
        """The copies that a loop makes, also through the likes of `enumerate`."""
        match target, items:
            case _, ast.Call(ast.Name("list" | "tuple" | "sorted" | "reversed"), [inner]):
                yield from self._iterated(target, inner)
            case _, ast.Call(ast.Attribute(inner, "values" | "copy")):
                yield from self._iterated(target, inner)
            case (ast.Tuple([_, part]), ast.Call(ast.Name("enumerate"), [inner, *_])) | (
                ast.Tuple([_, part]),
                ast.Call(ast.Attribute(inner, "items")),
            ):
                yield from self._iterated(part, inner)
            case ast.Tuple(parts), ast.Call(ast.Name("zip"), inners):
                for part, inner in zip(parts, inners):
                    yield from self._iterated(part, inner)
            case _:
                yield from self._assigned(target, items, (ANY_ITEM,))

    def _assigned(
        self, target: ast.expr, value: ast.expr, path: Path
    ) -> Iterator[tuple[ScopedName, Place]]:
        if isinstance(target, ast.Name):
            for place in self.places(value):
                yield self.variable(target), place.extended(*path)
        elif isinstance(target, ast.Tuple | ast.List):
            if isinstance(value, ast.Tuple) and not path and len(value.elts) == len(target.elts):
                for part, item in zip(target.elts, value.elts):
                    yield from self._assigned(part, item, ())
            else:
                for part in target.elts:
                    yield from self._assigned(part, value, (*path, ANY_ITEM))


def is_plain(function: Function) -> bool:
    """Whether a call of a function simply runs its body."""
    yields = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(function))
    return isinstance(function, ast.FunctionDef) and not function.decorator_list and not yields


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a function or a module, without the bodies of the functions in it."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, Function | ast.Lambda):
            yield from own_nodes(node)


def _alternatives(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.IfExp):
        yield from (*_alternatives(node.body), *_alternatives(node.orelse))
    else:
        yield node


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
            return name
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.alias(name, alias):
            return alias or name.partition(".")[0]
        case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
            return node.name
    return None
