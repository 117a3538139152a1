"""The collective steps from an evaluated gradient to its printed module."""

import runpy
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mpiad import capture, compat
from mpiad.errors import Error, located
from mpiad.gradient.arguments import Objective
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.front_ends import private_twins
from mpiad.printer import messages, parameters
from mpiad.printer.doubts import Doubts, doubts_of
from mpiad.printer.function import Function
from mpiad.printer.kernel_functions import Kernels
from mpiad.printer.lower.lowering import FAILING_GUARD, GUARD, UNREPEATABLE
from mpiad.printer.marks import Marked
from mpiad.printer.parameters import Parameter
from mpiad.printer.source import AdjointSource
from mpiad.printer.write.assembling import assembled
from mpiad.printer.write.variables import identifier
from mpiad.rules import RULES, Communicator
from mpiad.runtime.group import Group, Label
from mpiad.transform.analysis.dataflow import equations


def printed(
    evaluation: Evaluation,
    objective: Objective,
    title: str,
    given: Sequence[Parameter],
    returned: int | Sequence[int],
) -> AdjointSource:
    """The gradient is computed first, with all its checks, and the module has to reproduce it."""
    group, captured = evaluation.group, evaluation.captured
    value, _, gradients = evaluation.value_and_grad(objective)
    care, gradients = evaluation.by_convention(
        evaluation.invocation.structure.flatten_up_to(gradients)
    )
    with group.together(), captured.semantics():
        for loss in filter(None, captured.losses):
            raise Error(located(UNREPEATABLE, loss.site))
        if captured.unguardable:
            raise Error(located(UNREPEATABLE, captured.unguardable))
        captured = captured.with_program(captured.printable()) if captured.printable else captured
        program, is_recorded = captured.program.staged.program, captured.real is not None
        constants = captured.inputs[len(evaluation.invocation.leaves) :]
        site_of = capture.site_of if is_recorded else compat.site_of
        marked = Marked(
            program, _leaf_names(given), site_of, (GUARD, FAILING_GUARD) if is_recorded else ()
        )
    kernels = Kernels(group, program, [parameter.name for parameter in given], evaluation.has_moved)
    labels = _labels(group, program, is_recorded)
    with captured.semantics():
        survey = messages.survey(group, marked, constants, labels, is_recorded)
    names, rank_sets = _communicators(group, labels, has_twins=survey is None)
    has_guards = any(
        group.gather(is_recorded and any(e.params.get("name") == GUARD for e in equations(program)))
    )
    with group.together(), captured.semantics():
        lines, named = Function(
            marked=marked,
            parameters=given,
            constants=constants,
            replicated=evaluation.invocation.is_replicated,
            returned=returned,
            returns=bool(captured.outputs),
            weights=evaluation.weights,
            rank=group.rank,
            care=care,
            is_recorded=is_recorded,
            has_guards=has_guards,
            survey=survey,
            comms={comm: names[label] for comm, label in labels.items()},
            reserved=["comm", *rank_sets, *kernels.reserved],
            kernels=kernels,
        ).statements()
    shares = group.gather((lines, {name: constant.data for name, constant in named.items()}))
    doubts = kernels.with_theirs(doubts_of(evaluation, program, given))
    result = _result(doubts, given, returned)
    with group.together():
        source = (
            assembled(title, given, rank_sets, shares, result, kernels.functions)
            if group.rank == 0
            else None
        )
    source = group.comm.bcast(source)
    wanted = {
        n for parameter in given if parameter.role == "differentiated" for n in parameter.leaves
    }
    order = [
        n for position in np.atleast_1d(returned) for n in given[position].leaves if n in wanted
    ]
    _verify(group, source, given, [value, *(gradients[n] for n in order)], evaluation.epsilon)
    return source


def _result(doubts: Doubts, given: Sequence[Parameter], returned: int | Sequence[int]) -> str:
    """What `value_and_grad` returns. The sweeps know only dicts, lists and tuples."""
    passed = [f"as_dicts({p.name})" if p.has_classes else p.name for p in given]
    call = doubts.call(passed, returned)
    if not any(parameter.has_classes for parameter in given):
        return call
    if isinstance(returned, int):
        return f"shaped_like((None, {given[returned].name}), {call})"
    return f"shaped_like((None, [{', '.join(given[n].name for n in returned)}]), {call})"


def _leaf_names(given: Sequence[Parameter]) -> list[str]:
    names = {
        number: identifier(parameter.name + path)
        for parameter in given
        for number, path in zip(parameter.leaves, parameters.leaf_paths(parameter.example))
    }
    return [names[number] for number in sorted(names)]


def _labels(group: Group, program: compat.Program, is_recorded: bool) -> dict[Communicator, Label]:
    """Names for the communicators that are the same on all their ranks.

    A recording's are private already.
    """
    calls = [eqn for eqn in equations(program) if eqn.primitive in RULES]
    used = list(dict.fromkeys(eqn.params["comm"] for eqn in calls))
    private = dict(zip(used, used)) if is_recorded else private_twins(group, used)
    return {comm: label for comm in used if (label := group.label(private[comm]))}


def _communicators(
    group: Group, labels: Mapping[Communicator, Label], has_twins: bool
) -> tuple[dict[Label, str], dict[str, list[tuple[int, ...]]]]:
    """A variable for each, which disjoint ones share, and for each variable but `comm` its
    rank_sets of ranks.
    """
    everyone = tuple(range(group.size))
    names, rank_sets = dict[Label, str](), {"comm": [everyone]}
    for label in sorted(
        {label for theirs in group.gather(list(labels.values())) for label in theirs}
    ):
        rank_set = tuple(map(group.members.index, label[0]))
        if rank_set == everyone and "comm" not in names.values():
            names[label] = "comm"
            continue
        fitting = (
            name
            for name, among in rank_sets.items()
            if all(set(rank_set).isdisjoint(other) for other in among)
        )
        names[label] = next(fitting, f"comm_{len(rank_sets)}")
        rank_sets.setdefault(names[label], []).append(rank_set)
    rank_sets |= {f"{name}_bar": among for name, among in rank_sets.items() if has_twins}
    del rank_sets["comm"]
    return names, rank_sets


def _verify(
    group: Group,
    source: AdjointSource,
    given: Sequence[Parameter],
    expected: list[Any],
    epsilon: float,
) -> None:
    """At a true kink beside a tied branch, the module may take another side than mpiad.

    Its sweeps must agree then.
    """
    with group.together(), tempfile.TemporaryDirectory() as folder:
        source.save(path := Path(folder, "adjoint.py"))
        module = runpy.run_path(str(path))

        def difference() -> float:
            with group.together(communicates=True):
                try:
                    got = module["value_and_grad"](
                        *(parameter.example for parameter in given), comm=group.comm
                    )
                except ValueError as error:
                    text = (
                        f"The printed adjoint fails for these very arguments: {error}\n{_SENSITIVE}"
                    )
                    raise Error(located(text)) from None
            return _difference(group, jax.tree.leaves(got), expected, epsilon)

        if (found := difference()) and "Nearby" in module:
            module["Nearby"].settled = lambda nearby, **options: nearby
            found = difference()
        if found:
            raise Error(
                located(
                    f"The printed adjoint differs from mpiad.grad by {found:.3g}.\n{_SENSITIVE}"
                )
            )


def _difference(group: Group, got: list[Any], expected: list[Any], epsilon: float) -> float:
    """The largest, or zero if rounding explains it."""
    pairs = [
        (np.asarray(ours), np.asarray(theirs)) for ours, theirs in zip(got, expected, strict=True)
    ]
    with np.errstate(all="ignore"):
        differences = [np.where(np.isnan(a) & np.isfinite(b), np.inf, a - b) for a, b in pairs]
        sizes = [
            [np.nanmax(np.abs(x), initial=0) for x in (d, b)]
            for d, (_, b) in zip(differences, pairs)
        ]
    reports = group.gather((np.max(sizes, axis=0), epsilon))
    (difference, scale), epsilon = (
        np.max([size for size, _ in reports], axis=0),
        max(eps for _, eps in reports),
    )
    return float(difference) if difference > epsilon ** (1 / 3) * scale + epsilon**0.5 else 0


_SENSITIVE = (
    "NumPy rounds otherwise than XLA, and messages may arrive in another order. If the program is"
    " sensitive to that\nhere, print it for other arguments."
)
