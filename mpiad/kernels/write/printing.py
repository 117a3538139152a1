"""A kernel and its adjoint as functions for a printed module."""

import ast
from typing import NamedTuple

import numpy as np

from mpiad.errors import Site
from mpiad.kernels.differentiate import slopes
from mpiad.kernels.differentiate.flows import Memories, VariableActivity
from mpiad.kernels.differentiate.reversing import AdjointWriter
from mpiad.kernels.form import KernelFunction, Kind, Let, SideEffect, Var, sliced, walk
from mpiad.kernels.write import writing
from mpiad.kernels.write.naming import Names
from mpiad.kernels.write.tidying import Tidy, tidied
from mpiad.transform import Care


class ParameterRole(NamedTuple):
    """What a printed kernel and its adjoint do with one parameter."""

    name: str
    is_active: bool
    is_written: bool
    is_read_again: bool  # Whether its contents matter to the adjoint.
    is_written_again: bool
    # Whether its value may decide the shapes of results, or what memory they share.
    may_shape_results: bool
    order: str  # Of an array's elements in memory, if the text relies on it.


class Printed(NamedTuple):
    """A kernel and its adjoint as syntax trees, with what their caller has to know."""

    forward: Tidy
    adjoint: Tidy
    takes: list[bool]  # Which of the parameters the adjoint has. It has all the cotangents.
    roles: list[ParameterRole]
    tables: list[np.ndarray]  # The last parameters.
    may_return_a_table: bool
    may_raise: bool
    has_kinks: bool
    has_tests: bool  # Whether it compares active data.
    divides: bool  # Whether it has an active divisor, or a root.
    has_a_tolerance: bool
    shortcut: Site | None  # A test that may skip work, or end a solver.


def printed(
    function: KernelFunction,
    names: Names,
    memories: Memories,
    activity: VariableActivity,
    adjoint: AdjointWriter,
    tables: list[np.ndarray],
) -> Printed:
    parameters, body, results = function
    forward = _plain(
        tidied(writing.definition("forward", parameters, writing.lines(body), results), names)
    )
    reverse = _plain(tidied(adjoint.source, names))
    used = {x.id for x in ast.walk(reverse.function) if isinstance(x, ast.Name)}
    arguments = reverse.function.args.args
    takes = [x.arg in used for x in arguments[: len(parameters)]]
    arguments[: len(takes)] = [x for x, is_taken in zip(arguments, takes) if is_taken]

    lets = [x for x in walk(body) if isinstance(x, Let)]
    deciding = {x for x in results if x.is_array}
    shaping = sliced(body, deciding)
    is_by_contents = any(memories.read_by(statement) for statement in walk(shaping))
    is_reshaped = any(
        x.kind is Kind.OPAQUE or (x.kind is Kind.VIEW and "(" in x.text) for x in lets
    )

    def role(x: Var, own: ast.arg) -> ParameterRole:
        return ParameterRole(
            name=own.arg,
            is_active=x in activity.active,
            is_written=memories.of(x) in memories.written,
            is_read_again=x in adjoint.reads,
            is_written_again=memories.of(x) in adjoint.writes,
            may_shape_results=is_by_contents or (x in deciding and not x.is_array),
            order=x.type.layout if x.is_array and is_reshaped else "",
        )

    doubts = [(let, found) for let in lets if (found := slopes.doubts(let, activity.varied, 0))]
    has_kinks = any(
        slopes.kink(let, "") or slopes.is_a_root(let)
        for let in lets
        if let.result in activity.active
    )
    has_kinks |= any(slopes.edges(let, activity.varied) for let in lets)
    tolerance = next((let.site for let, found in doubts if found[1:]), None)
    roles = list(map(role, parameters, forward.function.args.args))
    of_tables = parameters[len(parameters) - len(tables) :]
    lends = not {*map(memories.of, results)}.isdisjoint(map(memories.of, of_tables))
    may_raise = any(isinstance(statement, SideEffect) for statement in walk(body))
    divides = any(
        slopes.division(let, activity.active, Care.PINNED) or let.rule in ("sqrt", "arccos")
        for let in lets
    )
    facts = may_raise, has_kinks, bool(doubts), divides, bool(tolerance), activity.exit or tolerance
    return Printed(forward, reverse, takes, roles, tables, lends, *facts)


def _plain(tidy: Tidy) -> Tidy:
    """Make a function return a tuple only for several results."""
    match (body := tidy.function.body)[-1]:
        case ast.Return(ast.Tuple([only])) as ending:
            ending.value = only
        case ast.Return(ast.Tuple([])) if body[1:]:
            body.pop()
    return tidy
