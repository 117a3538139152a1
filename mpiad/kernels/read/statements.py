"""The statements of a function that is being inlined.

A jump sets flags, which are variables like any other, and what it would skip goes into a branch on
them.
"""

import ast
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numba
import numpy as np

from mpiad.errors import Site
from mpiad.kernels.form import Unknown, Var
from mpiad.kernels.read import arrays, fields, functions, library, numbers
from mpiad.kernels.read.arrays import NumberList, stored
from mpiad.kernels.read.building import FALSE, MIXED, TRUE, ZERO, Names, constant
from mpiad.kernels.read.definitions import Tree, body_of
from mpiad.kernels.read.expressions import OPERATORS, Callees, Expressions, Inner

# The variables that stand for jumps. No variable of the user's can have these names.
_SKIPS = "$skips"  # The rest of this pass.
_BREAKS = "$breaks"
_RETURNS = "$returns"
_RESULT = "$result"
_HAS_BROKEN = "$has_broken"  # For the `else` of a loop.
_JUMPS = {
    ast.Continue: (_SKIPS,),
    ast.Break: (_SKIPS, _BREAKS),
    ast.Return: (_SKIPS, _BREAKS, _RETURNS),
}
# The value of a name that has a list. `_contents(name)` has an array and how much of that is used,
# and is not set while the list is empty, since the type of its items is not known then.
_LIST = object()


class _Assigns(Exception):
    """A loop has turned out to assign to these fields, and has to be read again."""


def _contents(name: str) -> str:
    return f"${name}_items"


def _jumps(statements: Sequence[ast.stmt]) -> bool:
    """Whether statements always end with a jump."""
    last = statements[-1] if statements else None
    return type(last) in _JUMPS or (
        isinstance(last, ast.If) and _jumps(last.body) and _jumps(last.orelse)
    )


def _appended_to(node: ast.AST) -> str | None:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [_])):
            return name
    return None


def _changed_by(node: ast.AST) -> str | None:
    """The name of the list or the array that a node may change."""
    match node:
        case ast.Subscript(ast.Name(name), _, ast.Store()):
            return name
    return _appended_to(node)


def _rebound(nodes: Sequence[ast.AST], before: Names) -> list[str]:
    """The names that a loop with these nodes may give another value."""
    bound = [x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    bound += [_contents(name) for name in (*bound, *map(_appended_to, nodes)) if name]
    updated = [
        x.target.id
        for x in nodes
        if isinstance(x, ast.AugAssign) and isinstance(x.target, ast.Name)
    ]
    # An array that is only updated stays the same one.
    return [
        name
        for name in bound
        if not (arrays.is_array(before.get(name)) and bound.count(name) == updated.count(name))
    ]


class CallStack(Callees, Protocol):
    """The reader of a whole kernel, which knows the frame of its innermost call."""

    frame: "Frame | None"


class Frame(Expressions):
    """The reading of one call.

    `file` is empty for a library's function, whose lines are not reported. `casts` is numba's
    `locals`.
    """

    def __init__(
        self, reader: CallStack, file: str, outside: Names, names: Names, casts: Names
    ) -> None:
        super().__init__(reader, outside, names | dict.fromkeys(_JUMPS[ast.Return], FALSE))
        self._stack, self._file, self._casts = reader, file, casts
        self._block = self._builder.block  # That of the statement that is being read.
        self.changed: Names = {}  # The fields of jitclasses that the call has assigned to.
        self.names.pop(_RESULT, None)

    def result_of(self, tree: Tree) -> object:
        """Read the function's body, and return its result."""
        builder = self._builder
        outer, caller = (builder.site, builder.hint), self._stack.frame
        self._stack.frame = self
        before = fields.among((caller or self).names)
        self.names |= before
        # Any other list is as good as a tuple.
        self._changed_lists = set(map(_changed_by, ast.walk(tree)))
        self.read(body_of(tree))
        self.changed = {
            name: self.names[name] for name, x in before.items() if self.names[name] is not x
        }
        if caller and self.changed:
            if caller._block is not builder.block:
                raise Unknown(
                    "a call that assigns to a field, in a part of an expression that may be skipped"
                )
            caller.names = caller.names | self.changed
        self._stack.frame = caller
        if (result := self.names.get(_RESULT)) is MIXED:
            raise Unknown("results with no common type")
        if result is not None:  # A path that reaches the end gives None in its place.
            builder.choose(self.names[_RETURNS], lambda: None, builder.fail)
        builder.site, builder.hint = outer
        return result

    def read(self, statements: Sequence[ast.stmt]) -> None:
        for number, statement in enumerate(statements):
            rest = statements[number + 1 :]
            if self._file:
                self._builder.site = Site(self._file, statement.lineno)
            self._builder.hint, self._block = "t", self._builder.block
            if isinstance(statement, ast.If) and (
                _jumps(statement.body) or _jumps(statement.orelse)
            ):
                arms = (
                    arm if _jumps(arm) else [*arm, *rest]
                    for arm in (statement.body, statement.orelse)
                )
                return self._branch(self._test(statement.test), *arms)
            self._statement(statement)
            if self.names[_SKIPS] != FALSE:
                return self._branch(self.names[_SKIPS], [], rest, running=True) if rest else None

    def _branch(self, test: Var, *arms: Sequence[ast.stmt], running: bool = False) -> None:
        """Read two arms. With `running`, it is known that no jump has been made in the second."""
        before = self.names

        def way(arm: Sequence[ast.stmt], flags: Sequence[str]) -> Names:
            self.names = before | dict.fromkeys(flags, FALSE)
            self.read(arm)
            return self.names

        flags = _JUMPS[ast.Return] * running
        self.names = self._builder.branch(
            test, lambda: way(arms[0], ()), lambda: way(arms[1], flags)
        )

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], ast.List([])):
                self._begin_list(name, None)
            case ast.Assign([ast.Tuple(targets) as target], ast.Tuple(values) as value):
                self._bind(target, self._value(value))
                for one, given in zip(targets, values):
                    if isinstance(one, ast.Name) and isinstance(given, ast.List) and not given.elts:
                        self._begin_list(one.id, None)
            case ast.Assign(
                [ast.Name(name)], ast.ListComp() | ast.BinOp(ast.List(), ast.Mult()) as value
            ):
                self._begin_list(name, self._value(value))
            case ast.Assign([ast.Name(name)], ast.List() as value) if name in self._changed_lists:
                items = self._value(value)
                if all(map(numbers.is_a_number, items)):
                    self._begin_list(name, NumberList(self._reader.call(np.array, items)))
                else:
                    self.names[name] = items
            case ast.Expr(ast.Call(args=[item])) if appended := _appended_to(statement):
                self._append(appended, self._value(item))
            case ast.FunctionDef(name, decorator_list=[]):
                self.names[name] = self._inner(statement)
            case ast.Assign(targets, value):
                self._builder.hint = targets[0].id if isinstance(targets[0], ast.Name) else "t"
                is_stored_once = len(targets) == 1 and isinstance(targets[0], ast.Subscript)
                found = self._lazily(value) if is_stored_once else self._value(value)
                for target in targets:
                    self._bind(target, found)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._bind(target, self._value(value))
            case ast.AugAssign(target, symbol, value):
                self._update(target, OPERATORS[type(symbol)], value)
            case ast.If(test, body, orelse):
                self._branch(self._test(test), body, orelse)
            case ast.For(target, ast.Call(function, [items]), body, []) if (
                self._value(function) is numba.literal_unroll
            ):
                if any(
                    isinstance(x, ast.Break | ast.Continue | ast.Return)
                    for x in ast.walk(statement)
                ):
                    raise Unknown("a jump in a loop that is unrolled")
                for item in self._value(items):
                    self._bind(target, item)
                    self.read(body)
            case ast.For(target, items):
                found = functions.counted(self._builder, self._value(items))
                self._loop(
                    statement,
                    found.bounds,
                    lambda index: self._bind(target, found.item(index)),
                    None,
                )
            case ast.While(test):
                self._loop(statement, [self._test(test)], lambda _: None, test)
            case ast.Return() | ast.Break() | ast.Continue():
                if isinstance(statement, ast.Return):
                    self.names[_RESULT] = statement.value and self._value(statement.value)
                self.names |= dict.fromkeys(_JUMPS[type(statement)], TRUE)
            case ast.Raise():
                self._builder.fail()
            case ast.Assert(test):
                self._builder.choose(self._test(test), lambda: None, self._builder.fail)
            case ast.Expr(value):
                self._value(value)
            case ast.Pass() | ast.Global() | ast.Delete([ast.Name()]):
                pass
            case _:
                raise Unknown(f"`{ast.unparse(statement).splitlines()[0]}`")

    def _loop(
        self,
        loop: ast.For | ast.While,
        bounds: Sequence[Var],
        begin: Callable[[Var], None],
        test: ast.expr | None,
        carried_fields: Sequence[str] = (),
    ) -> None:
        """Read a loop. `begin` binds its target, and `test` is that of a while loop."""
        builder, before, nodes = self._builder, self.names, list(ast.walk(loop))
        site = builder.site
        bound = [*_rebound(nodes, before), *carried_fields]
        returns = any(isinstance(x, ast.Return) for x in nodes)
        if returns:
            bound += _RETURNS, _RESULT

        def body(index: Var, carried: Names) -> tuple[Names, Var]:
            self.names = before | carried | {_RETURNS: FALSE}
            begin(index)
            self.read(loop.body)
            builder.site = site
            again = builder.choose(
                self.names[_BREAKS], lambda: FALSE, lambda: self._test(test) if test else TRUE
            )
            assigned = (
                name for name, x in fields.among(before).items() if self.names[name] is not x
            )
            if more := [name for name in assigned if name not in bound]:
                raise _Assigns(*more)
            after = {name: self.names[name] for name in bound if name in self.names}
            return after | {_HAS_BROKEN: self.names[_BREAKS]}, again

        first = {name: before[name] for name in bound if name in before} | {_HAS_BROKEN: FALSE}
        try:
            self.names = before | builder.loop(bounds, first, body)
        except _Assigns as found:
            self.names = before
            return self._loop(loop, bounds, begin, test, [*carried_fields, *found.args])
        if returns:
            self.names |= dict.fromkeys(_JUMPS[ast.Return], self.names[_RETURNS])
        if loop.orelse:
            self._branch(self.names[_HAS_BROKEN], [], loop.orelse, running=True)

    def _bind(self, target: ast.expr, value: object) -> None:
        builder = self._builder
        match target:
            case ast.Name() if isinstance(value, NumberList):
                raise Unknown("a second name for a list")
            case ast.Name(name):
                dtype = numbers.dtype_of(self._casts.get(name))
                self.names[name] = (
                    stored(builder, value) if dtype is None else numbers.cast(builder, value, dtype)
                )
                if isinstance(bound := self.names[name], Var) and bound.value is None:
                    bound.names.append(name)
            case ast.Tuple(targets) | ast.List(targets):
                items = [self._item(value, constant(number)) for number in range(len(targets))]
                for pair in zip(targets, items):
                    self._bind(*pair)
            case ast.Subscript(owner, key) if arrays.is_array(array := self._target(owner, key)):
                arrays.assign(builder, array, self._value(key), value)
            case ast.Attribute(owner, name) if (
                field := fields.key(self._value(owner), name)
            ) in self.names:
                old, new = self.names[field], stored(builder, value)
                if not (isinstance(new, Var) and new.is_array == old.is_array):
                    raise Unknown(f"an assignment to `{ast.unparse(target)}`")
                self.names[field] = new if new.is_array else numbers.cast(builder, new, old.dtype)
            case _:
                raise Unknown(f"an assignment to `{ast.unparse(target)}`")

    def _target(self, owner: ast.expr, key: ast.expr) -> Any:
        found = self._value(owner)
        return (
            found.array
            if isinstance(found, NumberList) and not isinstance(key, ast.Slice)
            else found
        )

    def _update(self, target: ast.expr, function: object, change: ast.expr) -> None:
        """Read an augmented assignment."""
        builder = self._builder
        builder.hint = target.id if isinstance(target, ast.Name) else "t"
        if not isinstance(target, ast.Subscript):
            old = self._value(target)
        elif arrays.is_array(array := self._target(target.value, target.slice)):
            old = arrays.item(builder, array, key := self._value(target.slice))
        else:
            raise Unknown(f"an assignment to `{ast.unparse(target)}`")
        if isinstance(old, Var) and old.is_array:
            arrays.assign(builder, old, ..., self._lazily(change), function)
        elif isinstance(target, ast.Subscript):
            arrays.assign(builder, array, key, self._binary(function, old, self._lazily(change)))
        else:
            self._bind(target, self._binary(function, old, self._lazily(change)))

    def _inner(self, tree: Tree) -> Inner:
        names = [parameter.arg for parameter in tree.args.args]
        defaults = dict(zip(names[::-1], map(self._value, tree.args.defaults[::-1])))

        def call(*args: object, **kwargs: object) -> object:
            given = defaults | dict(zip(names, [stored(self._builder, x) for x in args])) | kwargs
            if set(given) != set(names) or len(args) > len(names):
                raise Unknown("an inner function with other than plain parameters")
            seen = {name: self._named(name) if x is _LIST else x for name, x in self.names.items()}
            return Frame(self._stack, self._file, self._outside, seen | given, {}).result_of(tree)

        return Inner(call)

    def _named(self, name: str) -> object:
        return self._list(name) if self.names.get(name) is _LIST else super()._named(name)

    def _contents_of(self, name: str, dtype: np.dtype) -> tuple[Var, Var]:
        """A list's array and its length. If it is still empty, the array gets this dtype."""
        return self.names.get(_contents(name)) or (self._builder.new([ZERO], dtype), ZERO)

    def _list(self, name: str) -> NumberList:
        array, count = self._contents_of(name, np.dtype(float))
        return NumberList(stored(self._builder, arrays.item(self._builder, array, slice(count))))

    def _begin_list(self, name: str, items: NumberList | None) -> None:
        self.names[name] = _LIST
        self.names.pop(_contents(name), None)
        if items:
            self.names[_contents(name)] = items.array, functions.length(self._builder, items)

    def _append(self, name: str, item: object) -> None:
        if self.names.get(name) is not _LIST or not numbers.is_a_number(item):
            raise Unknown(
                "a list of something other than numbers, or one that grows under another name"
            )
        array, count = self._contents_of(name, item.dtype)
        if not np.can_cast(item.dtype, array.dtype):
            raise Unknown("a list with numbers of several types")
        self.names[_contents(name)] = self._reader.call(library.appended, array, count, item)

    def _collected(self, comprehension: ast.ListComp | ast.GeneratorExp) -> NumberList:
        """Read a comprehension as loops that append to a list."""
        before, name = self.names, "$list"
        statement: ast.stmt = ast.Expr(
            ast.Call(ast.Attribute(ast.Name(name, ast.Load()), "append"), [comprehension.elt], [])
        )
        for clause in reversed(comprehension.generators):
            for test in reversed(clause.ifs):
                statement = ast.If(test, [ast.copy_location(statement, comprehension)], [])
            statement = ast.For(
                clause.target, clause.iter, [ast.copy_location(statement, comprehension)], []
            )
        self.names = dict(before)
        self._begin_list(name, None)
        self._statement(statement)
        items = self._list(name)
        self.names = before | fields.among(self.names)
        return items
