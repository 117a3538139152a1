"""The statements of a function that only show or store what they compute.

Nothing in such a statement can reach the function's result. It calls only functions that compute or
write output, and it assigns only to *sinks*: local variables that no other kind of statement reads.
It may also add to a *store*, which is a container outside the function, if no code reads that.

All this goes by names. The survey checks that each callee is a library's and that no store is read.
If one is not as assumed it is *distrusted*, and the statements are sorted again.
"""

import ast
import re
from collections.abc import Collection, Iterator, Sequence

# The collectives among those that only read. Every rank has to show their results.
SHOWN_COLLECTIVES = frozenset({"allreduce", "reduce", "gather"})

_OUTPUT = re.compile(
    r"p?print|debug|info|warn|warning|error|critical|write|writelines|writerows?|flush"
    r"|save|savez|savetxt|savefig|savez_compressed|dump|tofile|to_csv|write_text|makedirs|mkdir"
    r"|create_dataset|create_group|set_description|set_postfix"
)
_READING = re.compile(
    r"abs|dumps|float|format|int|item|join|len|max|mean|min|norm|repr|round|sqrt|str|sum|tolist"
    r"|all|any|argmax|argmin|count_nonzero|dot|histogram|isfinite|isnan|log10|median|percentile|std"
    r"|array|asarray|astype|column_stack|concatenate|copy|hstack|ravel|reshape|stack|vstack"
    r"|dict|enumerate|items|list|range|tuple|zip|zfill|Path|with_suffix|Get_rank|hash|hex|view"
    r"|time|perf_counter|Wtime|now|ctime|strftime|" + "|".join(SHOWN_COLLECTIVES)
)
_STORING = re.compile(r"append|appendleft|extend|add|clear")
_CHANGING = re.compile(rf"{_STORING.pattern}|resize|close")
_MAKING = re.compile(
    r"list|dict|defaultdict|deque|empty|zeros|create_dataset|create_group|TemporaryDirectory"
)
_OPENING = re.compile(r"open|File")
_TO_WRITE = re.compile(r"[wax][bt]?")
_RETURNING_NONE = frozenset({"print", "append", "save", "savez", "savetxt"})
_SEEING_LOCALS = frozenset({"locals", "vars", "dir", "suppress", "eval", "query", "evaluate"})
_COLLECTING = frozenset({"list", "dict", "deque"})  # What they make has the items it is given.
# How many operands these take. One more is the array that NumPy is to write to.
_OPERANDS = {"abs": 1, "sqrt": 1, "log10": 1, "isfinite": 1, "isnan": 1, "dot": 2, "round": 2}

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Showing:
    """Sorts the syntax of the definitions that start on one line.

    `local` has the names of their variables, and `outer` those of the globals and closures that
    they use.
    """

    def __init__(
        self,
        definitions: Sequence[Definition],
        local: Collection[str],
        outer: Collection[str],
        distrusted: frozenset[str],
    ) -> None:
        self.nodes = nodes = [node for definition in definitions for node in ast.walk(definition)]
        self.callees: set[str] = set()  # The names that are taken for a library's functions.
        self.stores: set[str] = set()
        self.updated: set[str] = set()  # The containers whose items a shown statement updates.
        self._local, self._distrusted = local, distrusted
        # The names that may be given an object which has another name too.
        self.rebound = self._rebound()
        # The containers that may be given such an object as an item.
        self.holding = {name for node in nodes for name in _given_items(node)}
        shared = {name for x in nodes if isinstance(x, ast.Nonlocal) for name in x.names}
        is_open = any(map(_sees_assignments, nodes))
        self._sinks = set() if is_open else set(local) - set(outer) - shared
        self.shown = {part for unit in self._shown_units(definitions) for part in ast.walk(unit)}

    def _shown_units(self, definitions: Sequence[Definition]) -> list[ast.AST]:
        """Take all for shown at first. What a unit that is not shown reads is then no sink."""
        reads = _reads_by_unit(definitions)
        shown = list(reads)
        while True:
            self.stores.clear()
            self.updated.clear()
            remaining = []
            for unit in shown:
                if self._only_shows(unit):
                    remaining.append(unit)
                else:
                    self._sinks -= reads[unit]
            if remaining == shown:
                return shown
            shown = remaining

    def aside(self) -> set[str]:
        """The names whose values go nowhere but to output."""
        unread = self.shown | {part for node in self.nodes for part in self._receivers(node)}
        named = [(node, name) for node in self.nodes if (name := name_of(node))]
        read = {name for node, name in named if node not in unread and _is_loaded(node)}
        return {name for _, name in named} - read

    def lines(self) -> tuple[set[int], set[int]]:
        """The lines with any expression that only shows, and those with no other."""
        spans: dict[bool, set[int]] = {True: set(), False: set()}
        for node in self.nodes:
            if isinstance(node, ast.expr):
                spans[node in self.shown].update(range(node.lineno, (node.end_lineno or 0) + 1))
        return spans[True], spans[True] - spans[False]

    def _rebound(self) -> set[str]:
        harmless: set[ast.AST | None] = set()
        for node in self.nodes:
            match node:
                case ast.Assign([target], value) | ast.AnnAssign(target, value=value) if (
                    self._is_new(value)
                ):
                    harmless.add(target)
                case ast.withitem(value, target) if self._is_new(value):
                    harmless.add(target)
                case ast.AugAssign(target):
                    harmless.add(target)
        named = (x for x in self.nodes if isinstance(x, ast.Name | ast.Attribute))
        targets = {name_of(x) for x in named if not _is_loaded(x) and x not in harmless}
        for node in self.nodes:
            match node:
                case ast.arg(name) | ast.MatchAs(name=str(name)) | ast.MatchStar(str(name)):
                    targets.add(name)
                case ast.alias(name, other):
                    targets.add(other or name)
        return targets

    def _is_new(self, expression: ast.AST | None) -> bool:
        """Whether an expression makes an object that has no other name."""
        if isinstance(expression, ast.Call):
            return self._calls(expression, _MAKING) or self._opens_to_write(expression)
        return isinstance(expression, ast.Constant | ast.List | ast.Dict)

    def _receivers(self, node: ast.AST) -> Iterator[ast.AST]:
        """The container that a node changes without reading it."""
        match node:
            case ast.Expr(ast.Call(ast.Attribute(receiver))) if self._calls(node.value, _STORING):
                yield _container(receiver)
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield _container(node)

    def _only_shows(self, unit: ast.AST) -> bool:
        match unit:
            case ast.withitem(value, target):
                return self._is_new(value) and self._only_reads(value) and self._takes(target)
            case ast.Lambda(body=ast.Call(function) as call):
                returns_none = name_of(function) in _RETURNING_NONE
                return returns_none and self._only_shows(ast.Expr(call))
            case ast.If(test, body, orelse):
                return all(map(self._only_shows, (*body, *orelse))) and self._only_reads(test)
            case ast.For(target, items, body, orelse):
                is_idle = all(map(self._only_shows, (*body, *orelse)))
                return is_idle and self._only_reads(items) and self._takes(target)
            case ast.Assign(targets, value):
                return all(map(self._takes, targets)) and self._only_reads(value)
            case ast.AugAssign(ast.Subscript() as target, _, value):
                return self._may_update(target) and self._only_reads(value)
            case ast.AugAssign(target, _, value):
                return self._is_unread(target) and self._only_reads(value)
            case ast.Expr(ast.Call(ast.Attribute(receiver)) as call) if self._calls(
                call, _CHANGING
            ):
                arguments = (*call.args, *call.keywords)
                return all(map(self._only_reads, arguments)) and self._is_unread(receiver)
            case ast.Expr(ast.Call() as call):
                return self._calls(call, _OUTPUT) and self._only_reads(call)
        return isinstance(unit, ast.Pass)

    def _takes(self, target: ast.AST | None) -> bool:
        """Whether what is assigned to the target goes nowhere but to output."""
        match target:
            case ast.Name(name):
                return name in self._sinks
            case ast.Tuple(parts):
                return all(map(self._takes, parts))
            # The attributes of a part of an HDF5 file belong to that part.
            case ast.Subscript(ast.Attribute(container, "attrs") | container, key):
                return self._only_reads(key) and self._is_unread(container)
        return target is None

    def _may_update(self, item: ast.Subscript) -> bool:
        """Whether `+=` on the item changes nothing that has another name, as an array might."""
        name = name_of(item.value)
        if name in self.holding or not self._takes(item):
            return False
        if name in self.stores:
            self.updated.add(name)
        return True

    def _is_unread(self, container: ast.AST) -> bool:
        """Whether the container may be changed freely. If it is a store, that is noted."""
        name = name_of(container)
        if not name or name in self.rebound or name in self._distrusted:
            return False
        if isinstance(container, ast.Name) and name in self._local:
            return name in self._sinks
        if not self._only_reads(container):
            return False
        self.stores.add(name)
        return True

    def _only_reads(self, expression: ast.AST) -> bool:
        for node in ast.walk(expression):
            if isinstance(node, ast.Call):
                is_known = self._is_new(node) or self._calls(node, _READING, _OUTPUT)
                if not is_known or _changes_an_argument(node):
                    return False
            elif isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await):
                return False
        return True

    def _opens_to_write(self, call: ast.Call) -> bool:
        modes = [*call.args[1:2], *(x.value for x in call.keywords if x.arg == "mode")]
        texts = [str(mode.value) for mode in modes if isinstance(mode, ast.Constant)]
        return any(map(_TO_WRITE.fullmatch, texts)) and self._calls(call, _OPENING)

    def _calls(self, call: ast.AST, *kinds: re.Pattern[str]) -> bool:
        """Whether this calls a library's function of one of the kinds. Its name is then noted."""
        function = getattr(call, "func", call)
        name = name_of(function)
        is_local = getattr(function, "id", "") in self._local
        if is_local or name in self._distrusted or not any(x.fullmatch(name) for x in kinds):
            return False
        self.callees.add(name)
        return True


def name_of(node: ast.AST) -> str:
    """The name of a variable, an attribute or an import. For other nodes it is empty."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.alias(name):
            return name
    return ""


def _changes_an_argument(call: ast.Call) -> bool:
    """Whether a call that usually only reads may write to an array, or pace a generator."""
    name = name_of(call.func)
    if name == "zip":
        return any(isinstance(x, ast.Call) and name_of(x.func) == "range" for x in call.args)
    has_one_more = name in _OPERANDS and len(call.args) > _OPERANDS[name]
    return has_one_more or any(keyword.arg == "out" for keyword in call.keywords)


def _given_items(node: ast.AST) -> Iterator[str]:
    """The containers into which a node may put an object that has another name."""
    given: list[tuple[ast.AST, Sequence[ast.AST]]] = []
    match node:
        case ast.Assign(targets, value):
            for target in (part for each in targets for part in getattr(each, "elts", [each])):
                is_an_item = isinstance(target, ast.Subscript)
                given.append((_container(target), [value] if is_an_item else _items(value)))
        case ast.AnnAssign(target, value=value) | ast.AugAssign(target, value=value) if value:
            given.append((target, _items(value)))
        case ast.Call(ast.Attribute(receiver, method), items) if _STORING.fullmatch(method):
            given.append((receiver, items))
    for container, contents in given:
        if not all(isinstance(x, ast.Constant | ast.BinOp | ast.UnaryOp) for x in contents):
            yield name_of(container)


def _items(container: ast.AST) -> Sequence[ast.AST]:
    """The expressions from which a new container takes its items."""
    match container:
        case ast.List(items) | ast.Dict(values=items):
            return items
        case ast.Call(function, items, keywords) if name_of(function) in _COLLECTING:
            return [*items, *(keyword.value for keyword in keywords)]
    return []


def _sees_assignments(node: ast.AST) -> bool:
    """Whether the node makes an assignment matter, even if nothing reads its variable by name."""
    return isinstance(node, ast.ClassDef | ast.ExceptHandler) or name_of(node) in _SEEING_LOCALS


def _reads_by_unit(definitions: Sequence[Definition]) -> dict[ast.AST, set[str]]:
    """For each statement, lambda and item of a `with`, the variables that it uses itself.

    Later ones come first, so that one pass follows a chain of assignments back to its start.
    """
    reads: dict[ast.AST, set[str]] = {}
    pending: list[tuple[ast.AST, set[str]]] = [(node, set()) for node in definitions]
    while pending:
        node, names = pending.pop()
        if isinstance(node, ast.stmt | ast.withitem | ast.Lambda):
            names = reads[node] = set()
        match node:
            case ast.Name(name, ast.Load()) | ast.AugAssign(ast.Name(name)):
                names.add(name)
        pending += [(child, names) for child in ast.iter_child_nodes(node)]
    return reads


def _is_loaded(node: ast.AST) -> bool:
    """Whether a name is read. The target of `+=` is not: its value goes back under that name."""
    return not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)


def _container(node: ast.AST) -> ast.AST:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node
