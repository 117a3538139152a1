"""Printing the adjoint of a function's call, or of a script."""

import contextlib
import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mpiad.capture import Recorder
from mpiad.capture.session import Watch
from mpiad.errors import Error, located
from mpiad.gradient.agreement import Options
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.replay.races import capture_for_reuse
from mpiad.gradient.script import ScriptInvocation
from mpiad.printer import parameters
from mpiad.printer.parameters import Parameter
from mpiad.printer.printing import printed
from mpiad.printer.source import AdjointSource
from mpiad.runtime.group import Group
from mpiad.typing import PyTree

_FLOATS = frozenset(map(np.dtype, "efdFD"))
_READS_INPUT = re.compile(r"\binput\(|\bstdin\b")  # A second run would find nothing there.
_PRINTABLE_TYPES = (
    "NumPy's dtypes, in lists, tuples, dataclasses, namespaces and dicts with str or int keys"
)
_UNEQUAL_ARGUMENTS = (
    "The ranks pass different numbers of arguments. Pass None where a rank has none."
)


@dataclass
class _WithData(Invocation):
    """A call whose leaves from `count` on are inputs of the program too, but have no derivative."""

    count: int = 0

    def arguments(self, leaves: Sequence[Any], followed: Watch = lambda f: f) -> list[Any]:
        data = [
            jax.lax.stop_gradient(leaf) if self.is_traced else leaf for leaf in leaves[self.count :]
        ]
        return super().arguments([*leaves[: self.count], *data], followed)

    def run(self, recorder: Recorder | None) -> object:
        assert recorder
        seeds = [
            recorder.seed(leaf, has_derivative=n < self.count) for n, leaf in enumerate(self.leaves)
        ]
        return self.record(recorder, seeds)


def of_call(
    group: Group, invocation: Invocation, is_tuple: bool, objective: Objective, options: Options
) -> AdjointSource:
    """Print the adjoint of a call, together with the other ranks of the group.

    Arguments outside `argnums` that hold only floats stay inputs of the module, if mpiad can follow
    what is done to them. Otherwise the function is recorded again, and they are fixed.
    """
    fn, args, argnums = invocation.fn, invocation.args, invocation.argnums
    examples = list(map(parameters.snapshot, args))
    for position, variables in zip(argnums, invocation.structure.unflatten(invocation.leaves)):
        examples[position] = parameters.of_argument(args[position], variables)
    objects = {n: parameters.attributes(arg) for n, arg in enumerate(args) if examples[n] is ...}
    names = _agreed_names(group, invocation, examples)
    mine = [position for position in argnums if parameters.has_classes(args[position])]
    with_classes = {position for theirs in group.gather(mine) for position in theirs}

    def attempt(invocation: Invocation) -> AdjointSource:
        given = _parameters(names, examples, invocation.argnums, argnums, with_classes)
        again = None if invocation.is_traced else invocation.spared()
        evaluation = Evaluation(group, invocation, options, capture_for_reuse)
        for position, before in objects.items():
            example = parameters.unchanged(before, args[position])
            given[position] = given[position]._replace(example=example)
        returned = argnums if is_tuple else argnums[0]
        return printed(evaluation, objective, _title(fn), given, returned, again)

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


def _agreed_names(group: Group, invocation: Invocation, examples: Sequence[PyTree]) -> list[str]:
    """Rank 0's names for the parameters, after a check that all ranks' arguments can be printed."""
    mine = parameters.usable(parameters.names_of(invocation.fn, len(invocation.args)))
    names, *others = group.gather(mine)
    with group.together():
        if any(len(theirs) != len(names) for theirs in others):
            raise Error(located(_UNEQUAL_ARGUMENTS))
        for position in invocation.argnums:
            if examples[position] is ...:
                problem = f"Printed code cannot take argument {position}."
                raise Error(located(f"{problem} It has only {_PRINTABLE_TYPES}."))
    return names


def _parameters(
    names: Sequence[str],
    examples: Sequence[PyTree],
    inputs: Sequence[int],
    differentiated: Collection[int],
    with_classes: Collection[int],
) -> list[Parameter]:
    """Describe the parameters. The leaves of those at `inputs` are the program's, in that order."""
    given = [Parameter(name, "fixed", example) for name, example in zip(names, examples)]
    first = 0
    for position in inputs:
        end = first + len(parameters.leaf_paths(examples[position]))
        given[position] = Parameter(
            names[position],
            "differentiated" if position in differentiated else "data",
            examples[position],
            leaves=range(first, end),
            has_classes=position in with_classes,
        )
        first = end
    return given


def of_script(
    group: Group, invocation: ScriptInvocation, objective: Objective, options: Options
) -> AdjointSource:
    """Print the adjoint of a script, together with the other ranks of the group.

    Each number or array in the variables is a parameter, also for ranks that do not have it. As in
    the results of `mpiad grad`, a number's gradient is the sum over the ranks.
    """
    evaluation = Evaluation(group, invocation, options, capture_for_reuse)
    order = [variable.label for variable in invocation.variables]
    shares = group.gather(list(zip(invocation.names, invocation.groups)))
    owners = {label: variable for theirs in shares for label, variable in theirs}
    labels = sorted(owners, key=lambda label: order.index(owners[label]))
    leaves = zip(invocation.names, invocation.leaves, invocation.is_replicated)
    mine = [label for label, leaf, is_replicated in leaves if is_replicated or np.ndim(leaf)]
    as_they_are = {label for theirs in group.gather(mine) for label in theirs}
    given = []
    for name, label in zip(parameters.usable(labels), labels):
        is_summed = group.size > 1 and label not in as_they_are
        parameter = Parameter(name, "differentiated", ..., is_summed=is_summed)
        if label in invocation.names:
            number = invocation.names.index(label)
            example = np.array(invocation.leaves[number])
            parameter = parameter._replace(example=example, leaves=[number])
        given.append(parameter)
    title = f"{invocation.result} in {invocation.script.name}"
    returned = range(len(given)) if len(given) > 1 else 0
    again = None if _READS_INPUT.search(invocation.script.source) else invocation
    return printed(evaluation, objective, title, given, returned, again)


def _holds_only_floats(argument: object, example: PyTree, kinds: tuple[type, ...]) -> bool:
    found = [leaf for _, leaf in parameters.paths(example)]
    if not found or any(leaf is ... or np.asarray(leaf).dtype not in _FLOATS for leaf in found):
        return False
    # A subclass of an array gives the operators other meanings.
    leaves = jax.tree.leaves(argument)
    return all(
        isinstance(x, kinds) and (type(x) is np.ndarray or not isinstance(x, np.ndarray))
        for x in leaves
    )


def _title(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__qualname__", type(fn).__name__)).rpartition("<locals>.")[2]
