"""Printing the adjoint of a function's call, or of a script."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mpiad.capture import Recorder
from mpiad.capture.session import Watch
from mpiad.errors import Error, located
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.replay.races import capture_for_reuse
from mpiad.gradient.script import ScriptInvocation
from mpiad.printer import parameters
from mpiad.printer.parameters import Parameter
from mpiad.printer.printing import printed
from mpiad.printer.source import AdjointSource
from mpiad.runtime.group import Group

_FLOATS = frozenset(map(np.dtype, "efdFD"))


class _WithData(Invocation):
    """The leaves from `count` on are inputs of the program too, but have no derivative."""

    count = 0

    def arguments(self, leaves: Sequence[Any], followed: Watch = lambda f: f) -> list[Any]:
        data = [
            jax.lax.stop_gradient(leaf) if self.is_traced else leaf for leaf in leaves[self.count :]
        ]
        return super().arguments([*leaves[: self.count], *data], followed)

    def run(self, recorder: Recorder | None) -> Any:
        assert recorder
        seeds = [
            recorder.seed(leaf, has_derivative=n < self.count) for n, leaf in enumerate(self.leaves)
        ]
        return self.record(recorder, seeds)


def of_call(
    group: Group,
    invocation: Invocation,
    is_tuple: bool,
    objective: Objective,
    options: dict[str, Any],
) -> AdjointSource:
    """Collective.

    Other arguments that hold only floats stay inputs, if mpiad can follow what is done to them.
    """
    fn, args, argnums = invocation.fn, invocation.args, invocation.argnums
    examples = list(map(parameters.snapshot, args))
    for position, variables in zip(argnums, invocation.structure.unflatten(invocation.leaves)):
        examples[position] = parameters.of_argument(args[position], variables)
    objects = {n: parameters.attributes(arg) for n, arg in enumerate(args) if examples[n] is ...}
    names, *others = group.gather(parameters.usable(parameters.names_of(fn, len(args))))
    with group.together():
        if any(len(theirs) != len(names) for theirs in others):
            raise Error(
                located(
                    "The ranks pass different numbers of arguments. Pass None where a rank has"
                    " none."
                )
            )
        for position in argnums:
            if examples[position] is ...:
                takes = (
                    "NumPy's dtypes, in lists, tuples, dataclasses, namespaces "
                    "and dicts with str or int keys"
                )
                raise Error(
                    located(f"Printed code cannot take argument {position}. It has only {takes}.")
                )

    mine = [position for position in argnums if parameters.has_classes(args[position])]
    classy = {position for theirs in group.gather(mine) for position in theirs}

    def attempt(invocation: Invocation) -> AdjointSource:
        given, first = (
            [Parameter(name, "fixed", example) for name, example in zip(names, examples)],
            0,
        )
        for position in invocation.argnums:
            leaves = range(first, first := first + len(parameters.leaf_paths(examples[position])))
            role = "differentiated" if position in argnums else "data"
            given[position] = given[position]._replace(role=role, leaves=leaves)  # type: ignore[arg-type]
        for position in argnums:
            given[position] = given[position]._replace(has_classes=position in classy)
        evaluation = Evaluation(group, invocation, options, capture_for_reuse)
        for position, before in objects.items():
            given[position] = given[position]._replace(
                example=parameters.unchanged(before, args[position])
            )
        return printed(
            evaluation, objective, _title(fn), given, argnums if is_tuple else argnums[0]
        )

    kinds = (jax.Array,) if invocation.is_traced else (float, complex, np.ndarray, np.inexact)
    data = [
        n
        for n, arg in enumerate(args)
        if n not in argnums and _holds_only_floats(arg, examples[n], kinds)
    ]
    if any(group.gather(data)):
        widened = _WithData(**vars(Invocation.of(fn, args, {}, (*argnums, *data)).spared()))
        widened.count = len(invocation.leaves)
        widened.is_replicated[: widened.count] = invocation.is_replicated
        with contextlib.suppress(Error):
            return attempt(widened)
    return attempt(invocation)


def of_script(
    group: Group, invocation: ScriptInvocation, objective: Objective, options: dict[str, Any]
) -> AdjointSource:
    """Collective.

    Each number or array in the variables is a parameter, also for ranks that do not have it.
    """
    evaluation = Evaluation(group, invocation, options, capture_for_reuse)
    order = [variable.label for variable in invocation.variables]
    found = dict(
        pair
        for theirs in group.gather(list(zip(invocation.names, invocation.groups)))
        for pair in theirs
    )
    labels = sorted(found, key=lambda label: order.index(found[label]))
    numbers: Mapping[str, int] = {label: number for number, label in enumerate(invocation.names)}
    given = [
        (
            Parameter(
                name,
                "differentiated",
                np.array(invocation.leaves[numbers[label]]),
                [numbers[label]],
            )
            if label in numbers
            else Parameter(name, "differentiated", ...)
        )
        for name, label in zip(parameters.usable(labels), labels)
    ]
    title = f"{invocation.result} in {invocation.script.name}"
    return printed(evaluation, objective, title, given, range(len(given)) if len(given) > 1 else 0)


def _holds_only_floats(argument: Any, example: Any, kinds: tuple[type, ...]) -> bool:
    found = [leaf for _, leaf in parameters.paths(example)]
    if not found or not all(
        leaf is not ... and np.asarray(leaf).dtype in _FLOATS for leaf in found
    ):
        return False
    # A subclass of an array gives the operators other meanings.
    leaves = jax.tree.leaves(argument)
    return all(
        isinstance(x, kinds) and (type(x) is np.ndarray or not isinstance(x, np.ndarray))
        for x in leaves
    )


def _title(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__qualname__", type(fn).__name__)).rpartition("<locals>.")[2]
